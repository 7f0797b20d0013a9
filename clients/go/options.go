package pagewarden

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"os"
	"strings"
)

// An Option configures a [Client].
type Option func(*settings) error

type settings struct {
	tls     *tls.Config // nil for plain text
	apiKey  string
	retries retryMode
}

type retryMode int

const (
	oneRound retryMode = iota
	noRetries
	retriesUntilDeadline
)

func (s *settings) enableTLS() *tls.Config {
	if s.tls == nil {
		s.tls = &tls.Config{}
	}
	return s.tls
}

// WithTLS connects over TLS, and trusts the authorities in a PEM file. With an empty name it trusts
// the system's.
func WithTLS(caFile string) Option {
	return func(s *settings) error {
		config := s.enableTLS()
		if caFile == "" {
			return nil
		}
		pem, err := os.ReadFile(caFile)
		if err != nil {
			return err
		}
		config.RootCAs = x509.NewCertPool()
		if !config.RootCAs.AppendCertsFromPEM(pem) {
			return fmt.Errorf("%q holds no PEM certificate", caFile)
		}
		return nil
	}
}

// WithClientCertificate presents a certificate, for mutual TLS. It turns TLS on.
func WithClientCertificate(certFile, keyFile string) Option {
	return func(s *settings) error {
		certificate, err := tls.LoadX509KeyPair(certFile, keyFile)
		if err != nil {
			return fmt.Errorf("client certificate: %w", err)
		}
		s.enableTLS().Certificates = []tls.Certificate{certificate}
		return nil
	}
}

// WithTLSConfig connects over TLS with a copy of config, for such needs as certificates that
// rotate. It replaces the TLS options before it.
func WithTLSConfig(config *tls.Config) Option {
	return func(s *settings) error {
		s.tls = config.Clone()
		s.enableTLS()
		return nil
	}
}

// WithAPIKey sends a key with each call. Without TLS it travels as plain text.
func WithAPIKey(key string) Option {
	return func(s *settings) error {
		if key == "" || strings.ContainsFunc(key, func(r rune) bool { return r <= ' ' || r > '~' }) {
			return errors.New("an API key must be printable ASCII with no spaces, and not empty")
		}
		s.apiKey = key
		return nil
	}
}

// WithoutRetries makes the first refusal of a call its result.
func WithoutRetries() Option {
	return func(s *settings) error {
		s.retries = noRetries
		return nil
	}
}

// WithRetriesUntilDeadline makes a call that finds every replica busy or unavailable wait as long as
// they suggest, and try again, until its context ends or the client is closed. The context's error
// then also wraps the last refusal. Of this option and [WithoutRetries], the later one counts.
func WithRetriesUntilDeadline() Option {
	return func(s *settings) error {
		s.retries = retriesUntilDeadline
		return nil
	}
}
