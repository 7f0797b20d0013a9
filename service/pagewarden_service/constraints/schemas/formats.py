"""The values of `format` that can be enforced, as patterns for the whole string.

None allows an invalid string. Some leave out valid ones that common parsers reject, such as leap
seconds, so the opposite of a format is not known.
"""

_HEX = "[0-9A-Fa-f]"

_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"({_YEAR}-{_DAY}|(\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_MINUTE = r"([01]\d|2[0-3]):[0-5]\d"
_LOCAL_TIME = rf"{_MINUTE}:[0-5]\d(\.\d+)?"
_TIME = rf"{_LOCAL_TIME}([Zz]|[+-]{_MINUTE})"
_N = r"\d{1,6}"  # more would overflow Python's timedelta
_HOURS = f"T({_N}H({_N}M({_N}S)?)?|{_N}M({_N}S)?|{_N}S)"
_DURATION = f"P(({_N}Y({_N}M({_N}D)?)?|{_N}M({_N}D)?|{_N}D)({_HOURS})?|{_HOURS}|{_N}W)"

_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"


def _groups(most: int) -> str:
    return f"({_GROUP}(:{_GROUP}){{0,{most - 1}}})?" if most else ""


_IPV6 = "({})".format(
    "|".join(
        [f"({_GROUP}:){{7}}{_GROUP}", f"({_GROUP}:){{6}}{_IPV4}"]
        + [f"{_groups(left)}::{_groups(7 - left)}" for left in range(8)]
        + [f"{_groups(left)}::({_GROUP}:){{0,{5 - left}}}{_IPV4}" for left in range(6)]
    )
)
_IPV4_INTERFACE = rf"{_IPV4}(/(3[0-2]|[12]?\d))?"
_IPV6_INTERFACE = rf"{_IPV6}(/(12[0-8]|1[01]\d|[1-9]?\d))?"


def _ipv4_network(prefix: int) -> str:
    """No bit after the prefix is set."""
    whole, bits = divmod(prefix, 8)
    partial = "|".join(map(str, range(0, 256, 256 >> bits)))
    octets = [_OCTET] * whole + [f"({partial})", "0", "0", "0"]
    return r"\.".join(octets[:4]) + f"/{prefix}"


_IPV4_NETWORK = "|".join(map(_ipv4_network, range(33)))
_IPV6_NETWORK = "|".join([f"{_groups(n)}::/{16 * n}" for n in range(8)] + [f"{_IPV6}/128"])

_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
# Hyphens in third and fourth place mark Punycode, whose validity no pattern can tell.
_HOSTNAME = rf"(?=.{{1,253}}$)(?!(.*\.)?[^.][^.]--){_LABEL}(\.{_LABEL})*"
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"
_EMAIL = rf"{_ATOM}(\.{_ATOM})*@({_LABEL}(\.{_LABEL})*|\[({_IPV4}|IPv6:{_IPV6})\])"


def _uri(letters: str, *, reference: bool) -> str:
    """RFC 3986. `letters` are what an IRI adds to the unreserved characters."""

    def character(extra: str) -> str:
        return rf"([\w.~!$&'()*+,;={letters}{extra}-]|%{_HEX}{{2}})"

    authority = rf"//({character(':')}*@)?(\[{_IPV6}\]|{character('')}*)(:\d*)?"
    segments, segment = f"(/{character(':@')}*)*", character(":@") + "+"
    rooted = f"{authority}{segments}|/({segment}{segments})?"
    start = f"[A-Za-z][A-Za-z0-9+.-]*:({rooted}|{segment}{segments})?"
    if reference:
        start += f"|({rooted}|{character('@')}+{segments})?"
    return rf"({start})(\?{character(':@/?')}*)?(#{character(':@/?')}*)?"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(digit: str) -> str:
    return f"({digit}{{4}})*({digit}[AQgw]==|{digit}{{2}}[AEIMQUYcgkosw048]=)?"


_IRI_LETTERS = r"\xA0-\uD7FF\uF900-\uFDCF\uFDF0-\uFFEF"
_POINTER = "(/([^/~]|~[01])*)*"
_TEXT = r"[\s\S]*"

FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": _DURATION,
    "email": _EMAIL,
    "idn-email": _EMAIL,
    "hostname": _HOSTNAME,
    "idn-hostname": _HOSTNAME,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uri": _uri("", reference=False),
    "uri-reference": _uri("", reference=True),
    "iri": _uri(_IRI_LETTERS, reference=False),
    "iri-reference": _uri(_IRI_LETTERS, reference=True),
    "uuid": _uuid(_HEX, _HEX),
    "json-pointer": _POINTER,
    "relative-json-pointer": rf"(0|[1-9]\d*)(#|{_POINTER})",
    # The rest are OpenAPI's and Pydantic's.
    **{f"uuid{version}": _uuid(str(version), "[89ABab]") for version in range(1, 9)},
    "date-time-local": f"{_DATE}T{_LOCAL_TIME}",
    "time-local": _LOCAL_TIME,
    "byte": _base64("[A-Za-z0-9+/]"),
    "base64": _base64("[A-Za-z0-9+/]"),
    "base64url": _base64(r"[\w-]"),
    "fraction": r"-?\d+(/[1-9]\d*)?",
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "ipv4interface": _IPV4_INTERFACE,
    "ipv6interface": _IPV6_INTERFACE,
    "ipvanyinterface": f"{_IPV4_INTERFACE}|{_IPV6_INTERFACE}",
    "ipv4network": _IPV4_NETWORK,
    "ipv6network": _IPV6_NETWORK,
    "ipvanynetwork": f"{_IPV4_NETWORK}|{_IPV6_NETWORK}",
    "binary": _TEXT,
    "password": _TEXT,
    "path": _TEXT,
    "unknown": _TEXT,
}
