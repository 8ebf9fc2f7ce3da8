package directory

import (
	"strings"
	"testing"
)

func TestEtcdURLsAreReadAsTheyAreTyped(t *testing.T) {
	for text, want := range map[string]string{
		"etcd://a:1, B:2 ,/Job":               "etcd://a:1,b:2/Job",
		"ETCD:// a:1/job ? TLS = ON":          "etcd://a:1/job?tls=on",
		"etcd://a:1/job?tls=1":                "etcd://a:1/job?tls=on",
		"etcd://a:1/job?tls=Yes&":             "etcd://a:1/job?tls=on",
		"etcd://a:1/job?tls=off":              "etcd://a:1/job",
		"etcd://a:1/job?CA=Ca.pem & key= k ":  "etcd://a:1/job?ca=Ca.pem&key=k&tls=on",
		"etcd://a:1/job?tls=perhaps":          "want one of",
		"etcd://a:1/job?tls=off&ca=ca.pem":    "another option turns it on",
		"etcd://a:1/job?password=a":           "options are",
		"etcd:// , /job":                      "want etcd://",
		"etcd://user:password@a:1/job?tls=on": "no user or password",
	} {
		at, err := Parse(text)
		if err == nil && at.String() != want || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%q gave %v and %v, want %q", text, at, err, want)
		}
	}
}
