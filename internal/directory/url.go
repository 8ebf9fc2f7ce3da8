package directory

import (
	"errors"
	"fmt"
	"net/url"
	"path/filepath"
	"slices"
	"strings"

	"github.com/tutti-ccl/tutti/internal/parse"
)

// Parse returns the store that the value of TUTTI_RENDEZVOUS names, or nil if the value is no URL. The result is the same
// however the text is spaced, and whatever the case of all but its paths.
func Parse(text string) (*url.URL, error) {
	scheme, rest, isURL := strings.Cut(text, "://")
	scheme = parse.Squeeze(scheme)
	rest = parse.Trim(rest)
	switch {
	case !isURL:
		return nil, nil
	case scheme == "file" && filepath.IsAbs(rest):
		return &url.URL{Scheme: scheme, Path: rest}, nil
	case scheme == "file":
		return nil, errors.New("want file:// and then an absolute path, as in file:///shared/job")
	case scheme != "etcd":
		return nil, errors.New("want host:port, file:///directory or etcd://host:port/prefix")
	}
	rest, query, _ := strings.Cut(rest, "?")
	list, prefix, _ := strings.Cut(rest, "/")
	hosts := strings.FieldsFunc(parse.Squeeze(list), func(r rune) bool { return r == ',' })
	if len(hosts) == 0 || strings.Contains(rest, "@") {
		return nil, errors.New("want etcd://host:port/prefix, with no user or password: a client proves itself by its certificate")
	}
	options, err := parseEtcdOptions(query)
	return &url.URL{Scheme: scheme, Host: strings.Join(hosts, ","), Path: "/" + parse.Trim(prefix), RawQuery: options.Encode()}, err
}

// parseEtcdOptions returns no options if TLS is off. Otherwise it returns tls=on, and the files that were named.
func parseEtcdOptions(query string) (url.Values, error) {
	given, err := url.ParseQuery(query)
	if err != nil {
		return nil, err
	}
	options := url.Values{}
	turnedOff := false
	for name, values := range given {
		name, value := parse.Squeeze(name), parse.Trim(values[0])
		switch {
		case name == "tls":
			on, err := parse.Bool(value)
			if err != nil {
				return nil, fmt.Errorf("etcd's option tls: %w", err)
			}
			if on {
				options.Set("tls", "on")
			}
			turnedOff = turnedOff || !on
		case slices.Contains([]string{"ca", "cert", "key"}, name):
			options.Set(name, value)
			options.Set("tls", "on")
		case name != "" || value != "":
			return nil, errors.New("etcd's options are ca, cert, key and tls")
		}
	}
	if turnedOff && len(options) > 0 {
		return nil, errors.New("etcd's option tls is off, but another option turns it on")
	}
	return options, nil
}
