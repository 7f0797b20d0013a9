"""Reads the TLS files. gRPC would not say which is wrong, or would fail every handshake."""

from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import grpc
import structlog
from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.x509.oid import ExtendedKeyUsageOID, PublicKeyAlgorithmOID

from pagewarden_engine.errors import StartupError
from pagewarden_service.access.files import read_file
from pagewarden_service.access.reloading import Reloadable

log = structlog.get_logger()

# gRPC's BoringSSL signs a handshake with fewer kinds of key than it accepts in an authority.
_HANDSHAKE_KEYS = ("RSA", "P-256", "P-384")
_AUTHORITY_KEYS = (*_HANDSHAKE_KEYS, "P-224", "P-521", "Ed25519")
_CURVES = {f"secp{bits}r1": f"P-{bits}" for bits in (224, 256, 384, 521)}
_ALGORITHMS = {
    PublicKeyAlgorithmOID.RSAES_PKCS1_v1_5: "RSA",
    PublicKeyAlgorithmOID.RSASSA_PSS: "RSA-PSS",
    PublicKeyAlgorithmOID.DSA: "DSA",
    PublicKeyAlgorithmOID.ED25519: "Ed25519",
    PublicKeyAlgorithmOID.ED448: "Ed448",
}
_NAMED_CURVE = bytes.fromhex("06072a8648ce3d020106")  # DER: id-ecPublicKey, and then an OID
_LEAST_RSA_BITS = 2048


def credentials(
    current: Reloadable[grpc.ServerCertificateConfiguration], *, checks_clients: bool
) -> grpc.ServerCredentials:
    """gRPC asks before each handshake, so connections that are open keep what they began with."""
    in_use = current.value

    def renewal() -> grpc.ServerCertificateConfiguration | None:
        nonlocal in_use
        previous, in_use = in_use, current.value
        return None if in_use is previous else in_use

    # The stubs do not know that None means no change.
    return grpc.dynamic_ssl_server_credentials(in_use, renewal, checks_clients)  # type: ignore[arg-type]


def read(cert: Path, key: Path, client_ca: Path | None) -> grpc.ServerCertificateConfiguration:
    """Raises StartupError."""
    where = f"--tls-cert {cert}"
    chain = leaf, *issuers = _read_certificates("--tls-cert", cert)
    if problem := _leaf_problem(leaf):
        raise StartupError(f"{where} {problem}.")
    for number, issuer in enumerate(issuers, start=2):
        if problem := _key_problem(issuer, _AUTHORITY_KEYS):
            raise StartupError(f"{where}: certificate {number} {problem}.")
    if not leaf.not_valid_before_utc <= datetime.now(UTC) <= leaf.not_valid_after_utc:
        period = f"{leaf.not_valid_before_utc:%F %R} to {leaf.not_valid_after_utc:%F %R} UTC"
        log.warning("bad_certificate", detail=f"{where} is valid only from {period}.")
    authorities = _to_pem(_read_authorities(client_ca)) if client_ca else None
    pair = _read_key(key, leaf), _to_pem(chain)
    return grpc.ssl_server_certificate_configuration([pair], authorities)


def _read_certificates(flag: str, path: Path) -> list[x509.Certificate]:
    try:
        certificates = x509.load_pem_x509_certificates(read_file(flag, path).encode())
        for each in certificates:  # their parts are parsed only when they are asked for
            _ = each.extensions, each.not_valid_after_utc, _key_kind(each)
            with suppress(UnsupportedAlgorithm):
                each.public_key()
    except (ValueError, x509.InvalidVersion, x509.DuplicateExtension):
        raise StartupError(f"{flag} {path} holds no PEM certificate, or a damaged one.") from None
    return certificates


def _read_authorities(path: Path) -> list[x509.Certificate]:
    """One that cannot be used shuts out only its own clients, so it is enough that some can."""
    authorities = _read_certificates("--tls-client-ca", path)
    problems = [
        f"--tls-client-ca {path}: certificate {number} {problem}."
        for number, authority in enumerate(authorities, start=1)
        if (problem := _key_problem(authority, _AUTHORITY_KEYS))
    ]
    if len(problems) == len(authorities):
        raise StartupError(problems[0])
    for problem in problems:
        log.warning("bad_certificate", detail=problem)
    return authorities


def _read_key(path: Path, leaf: x509.Certificate) -> bytes:
    wrong = StartupError(
        f"--tls-key {path} is not the unencrypted PEM key of the first certificate in --tls-cert."
    )
    try:
        key = serialization.load_pem_private_key(read_file("--tls-key", path).encode(), None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise wrong from None
    if key.public_key() != leaf.public_key():
        raise wrong
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def _leaf_problem(leaf: x509.Certificate) -> str | None:
    if problem := _key_problem(leaf, _HANDSHAKE_KEYS):
        return problem
    key = leaf.public_key()
    if isinstance(key, rsa.RSAPublicKey) and key.key_size < _LEAST_RSA_BITS:
        return f"has an RSA key of {key.key_size} bits. Use at least {_LEAST_RSA_BITS}"
    for extension in leaf.extensions:
        uses = extension.value
        if isinstance(uses, x509.ExtendedKeyUsage) and ExtendedKeyUsageOID.SERVER_AUTH not in uses:
            return "is not for a server: its extended key usage lacks serverAuth"
        signs_by_curve = isinstance(key, ec.EllipticCurvePublicKey)
        if isinstance(uses, x509.KeyUsage) and signs_by_curve and not uses.digital_signature:
            return "cannot sign a handshake: its key usage lacks digitalSignature"
    return None


def _key_problem(certificate: x509.Certificate, usable: tuple[str, ...]) -> str | None:
    if (kind := _key_kind(certificate)) in usable:
        return None
    return f"has a key of the kind {kind}, which gRPC cannot use here. Use RSA, P-256 or P-384"


def _key_kind(certificate: x509.Certificate) -> str:
    algorithm = certificate.public_key_algorithm_oid
    if algorithm != PublicKeyAlgorithmOID.EC_PUBLIC_KEY:
        return _ALGORITHMS.get(algorithm, algorithm.dotted_string)
    if _NAMED_CURVE not in certificate.tbs_certificate_bytes:  # the library would name it for us
        return "EC with explicit parameters"
    try:
        key = certificate.public_key()
    except UnsupportedAlgorithm:
        return "EC on a rare curve"
    assert isinstance(key, ec.EllipticCurvePublicKey)
    return _CURVES.get(key.curve.name, key.curve.name)


def _to_pem(certificates: list[x509.Certificate]) -> bytes:
    return b"".join(each.public_bytes(serialization.Encoding.PEM) for each in certificates)
