package tutti_test

import (
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/settings"
	"github.com/tutti-ccl/tutti/internal/sys"
)

// effect returns those of the values that can be compared.
func effect(t *testing.T, opts ...tutti.Option) (fields []any) {
	values, err := settings.Resolve(nil, opts)
	must(t, err)
	for field, value := range reflect.ValueOf(*values).Fields() {
		if field.IsExported() && field.Name != "Log" && field.Name != "Secret" {
			fields = append(fields, value.Interface())
		}
	}
	return append(fields, values.Secret.Reveal(), values.Log.Enabled(t.Context(), slog.LevelDebug))
}

func TestEveryOptionActsAsItsVariable(t *testing.T) {
	secretFile := filepath.Join(t.TempDir(), "secret")
	must(t, os.WriteFile(secretFile, []byte("swordfish"), 0o600))
	options := map[tutti.Option]string{
		tutti.WithRank(2):                        "2",
		tutti.WithSize(3):                        "3",
		tutti.WithRendezvous("127.0.0.1:9"):      "127.0.0.1:9",
		tutti.WithSecret("swordfish"):            "swordfish",
		tutti.WithSecretFile(secretFile):         secretFile,
		tutti.WithJob("a job"):                   "a job",
		tutti.WithInsecure(true):                 "on",
		tutti.WithTransports("shm", "tcp"):       "shm,tcp",
		tutti.WithTLS(true):                      "on",
		tutti.WithRDMADevices("a", "b:1"):        "a,b:1",
		tutti.WithRDMAGID(3):                     "3",
		tutti.WithRDMATrafficClass(106):          "0x6a",
		tutti.WithRDMAServiceLevel(3):            "3",
		tutti.WithRDMAPKeyIndex(1):               "1",
		tutti.WithRDMATimeout(0):                 "0",
		tutti.WithRDMARetries(0):                 "0",
		tutti.WithGPUDirect(false):               "off",
		tutti.WithCUDAIPC(false):                 "off",
		tutti.WithSeparateGPUs(true):             "on",
		tutti.WithInterfaces("a", "b"):           "a,b",
		tutti.WithPortRange(2000, 2010):          "2000-2010",
		tutti.WithHostID("a"):                    "a",
		tutti.WithSilenceLimit(time.Minute):      "60",
		tutti.WithStrictMajority(true):           "on",
		tutti.WithDoor("127.0.0.1:9"):            "127.0.0.1:9",
		tutti.WithJoin("127.0.0.1:8", "[::1]:9"): "127.0.0.1:8,[::1]:9",
		tutti.WithIDLifetime(time.Hour):          "1h",
		tutti.WithReproducible(true):             "on",
		tutti.WithAlgorithm("tree"):              "tree",
		tutti.WithChunkSize(1 << 20):             "1M",
		tutti.WithLogLevel(slog.LevelDebug):      "debug",
		tutti.WithMetrics("9400"):                "9400",
		tutti.WithTraceDir("traces"):             "traces",

		tutti.WithSingleCopy(!sys.SuitsSingleCopy()):                             fmt.Sprint(!sys.SuitsSingleCopy()),
		tutti.WithAdvertisedAddress(netip.AddrPortFrom(netip.IPv6Loopback(), 0)): "::1",
	}
	byName := make(map[string]tutti.Option)
	for option := range options {
		byName[fmt.Sprint(option)] = option
	}
	for _, setting := range settings.Table {
		if setting == settings.Faults {
			continue // its option takes a set, and no text
		}
		t.Run(setting.Option, func(t *testing.T) {
			option, ok := byName[setting.Option+"(…)"]
			if !ok {
				t.Fatal("no option above has this name")
			}
			unset, got := effect(t), effect(t, option)
			t.Setenv(setting.Variable, options[option])
			if want := effect(t); !reflect.DeepEqual(got, want) || reflect.DeepEqual(got, unset) {
				t.Errorf("the option gives %v, the variable %v, and neither %v", got, want, unset)
			}
		})
	}
}
