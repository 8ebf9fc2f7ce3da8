package settings

import (
	"errors"
	"strings"

	"github.com/tutti-ccl/tutti/internal/directory"
)

func parseRendezvous(v *Values, text string) (err error) {
	v.Rendezvous = text
	if v.Directory, err = directory.Parse(text); v.Directory != nil || err != nil {
		return err
	}
	return checkAddress(text, 1)
}

func parseTLS(v *Values, text string) error {
	if err := parseBool(&v.TLS, text); err != nil || !v.TLS {
		return err
	}
	if v.RDMA && !v.TCP {
		return errors.New("TUTTI_TRANSPORT has rdma and not tcp, and RDMA would cross the network in clear")
	}
	v.RDMA = false
	return nil
}

func parseMetrics(v *Values, text string) error {
	if v.Metrics = text; !strings.Contains(text, ":") {
		v.Metrics = "127.0.0.1:" + text
	}
	if checkAddress(v.Metrics, 1) != nil {
		return errors.New("want a port, or host:port, such as 0.0.0.0:9400 for every interface")
	}
	return nil
}
