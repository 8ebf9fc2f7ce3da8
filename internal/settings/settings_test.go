package settings

import (
	"bytes"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"testing"
)

// isolate hides the caller's own variables, and returns what is logged from now on.
func isolate(t *testing.T) *bytes.Buffer {
	for _, entry := range os.Environ() {
		if name, _, _ := strings.Cut(entry, "="); strings.HasPrefix(strings.ToUpper(name), "TUTTI_") {
			t.Setenv(name, "") // so that it comes back
			_ = os.Unsetenv(name)
		}
	}
	warned.Clear()
	logged, before := new(bytes.Buffer), slog.Default()
	slog.SetDefault(slog.New(slog.NewTextHandler(logged, nil)))
	t.Cleanup(func() { slog.SetDefault(before) })
	return logged
}

func load(t *testing.T, options ...Given) *Values {
	t.Helper()
	v, err := Load(options)
	if err != nil {
		t.Fatal(err)
	}
	return v
}

func TestSpellingsReadAsMeant(t *testing.T) {
	isolate(t)
	for _, test := range []struct {
		setting   *Setting
		spellings string // between bars
		want      string // among the fields of Values
	}{
		{Reproducible, "1|true|on|yes| TRUE |Yes", "Reproducible:true"},
		{Reproducible, "0|false|OFF|no|| ", "Reproducible:false"},
		{ChunkSize, "1M|1MiB|1048576|1 mb| 1024k |1024KiB|1048576B", "ChunkSize:1048576"},
		{ChunkSize, "1.5K|1536", "ChunkSize:1536"},
		{ChunkSize, "8G", "ChunkSize:8589934592"},
		{Silence, "1500ms|1.5|1.5 S| 1s 500ms", "Silence:1.5s"},
		{Silence, "", "Silence:10m0s"},
		{Transport, "|shm tcp rdma", "Transports:shm,rdma,tcp"},
		{Transport, "shm,tcp|TCP, SHM", "Transports:shm,tcp"},
		{Transport, "tcp| Tcp,", "Transports:tcp"},
		{Transport, "rdma,tcp", "Transports:rdma,tcp"},
		{Interfaces, "eth1,Eth0| eth1 , Eth0|eth1 Eth0", "Interfaces:[eth1 Eth0]"},
		{Ports, "2000-2010| 2000 - 2010", "Ports:{First:2000 Last:2010}"},
		{Ports, "65535", "Ports:{First:65535 Last:65535}"},
		{Advertised, "::1|[::1]", "Advertised:[::1]:0"},
		{Advertised, " 127.0.0.1:9", "Advertised:127.0.0.1:9"},
		{Rendezvous, " [::1]:9 ", "Rendezvous:[::1]:9"},
		{Algorithm, "tree| TREE", "Algorithm:tree"},
		{Algorithm, "|Auto", "Algorithm:"},
		{RDMAGID, "3|0x3", "RDMAGID:3"},
		{RDMATrafficClass, "106|0x6a| 0X6A |0106", "RDMATrafficClass:106"},
		{RDMATrafficClass, "|0|0x00", "RDMATrafficClass:0"},
		{RDMAServiceLevel, "15|0xf", "RDMAServiceLevel:15"},
		{RDMAServiceLevel, "", "RDMAServiceLevel:0"},
		{RDMAPKeyIndex, "1023|0x03ff", "RDMAPKeyIndex:1023"},
		{RDMAPKeyIndex, "", "RDMAPKeyIndex:0"},
		{RDMATimeout, "|20|0x14|020", "RDMATimeout:20"},
		{RDMATimeout, "0", "RDMATimeout:0"},
		{RDMATimeout, "31", "RDMATimeout:31"},
		{RDMARetries, "|7", "RDMARetries:7"},
		{RDMARetries, "0", "RDMARetries:0"},
		{GPUDirect, "|auto| AUTO", "GPUDirect:auto"},
		{GPUDirect, "1|on|True|yes", "GPUDirect:on"},
		{GPUDirect, "0|OFF|false|no", "GPUDirect:off"},
		{Rank, "0| 0 ", "Rank:0"},
		{Rank, "", "Rank:-1"},
	} {
		for text := range strings.SplitSeq(test.spellings, "|") {
			t.Setenv(test.setting.Variable, text)
			if v, err := Load(nil); err != nil || !strings.Contains(fmt.Sprintf("%+v", v), test.want+" ") {
				t.Errorf("%s=%q gave %+v, %v; want %s", test.setting.Variable, text, v, err, test.want)
			}
		}
		t.Setenv(test.setting.Variable, "")
	}
}

func TestBadValueNamesItsVariableAndNeverTheSecret(t *testing.T) {
	isolate(t)
	t.Setenv(Secret.Variable, "swordfish")
	for setting, values := range map[*Setting]string{
		Rank:         "-1|one|1.5|99999999",
		Size:         "0|99999999999999999999",
		Rendezvous:   "host|:80|host:0|host:65536|host:http|::1:80",
		Transport:    "udp|,|shm;tcp",
		Ports:        "0|2-1|1-65536|-5|1-2-3",
		Advertised:   "example|127.0.0.1:65536|[::1",
		Silence:      "soon|0|-1s|1ms|NaN|inf",
		IDLifetime:   "0",
		Reproducible: "2|maybe",
		Algorithm:    "best",
		ChunkSize:    "-1|1X|M|0.5|NaN|inf|1e30",
		Log:          "loud",

		RDMATrafficClass: "-1|256|0x100|6a|0x|0x-1|1_0",
		RDMAServiceLevel: "-1|16",
		RDMAPKeyIndex:    "-1|1024",
		RDMATimeout:      "-1|32",
		RDMARetries:      "-1|8",
		GPUDirect:        "2|PXB",
	} {
		for text := range strings.SplitSeq(values, "|") {
			t.Setenv(setting.Variable, text)
			_, asVariable := Load(nil)
			t.Setenv(setting.Variable, "")
			_, asOption := Load([]Given{newGiven(setting, text), newGiven(Secret, "swordfish")})
			for source, err := range map[string]error{setting.Variable: asVariable, setting.Option + " (" + setting.Variable + ")": asOption} {
				if got := fmt.Sprint(err); !strings.HasPrefix(got, fmt.Sprintf("%s is %q: ", source, text)) || strings.Contains(got, "swordfish") {
					t.Errorf("%s of %q gave %v", source, text, err)
				}
			}
		}
	}
}

func TestAKeyOrADurationIsToldWhatIsWanted(t *testing.T) {
	for _, test := range []struct {
		setting      *Setting
		values, want string
	}{
		{RDMAPKeyIndex, "0x8001|0x7fff|0xFFFF|ffff|8001|32769", "not the key itself: the index is the name of the file that holds the key"},
		{RDMATimeout, "30s|500ms|4.3|3600", "not a duration: the timeout is 4.096 µs × 2^n"},
	} {
		for text := range strings.SplitSeq(test.values, "|") {
			if err := test.setting.Check(text); !strings.Contains(fmt.Sprint(err), test.want) {
				t.Errorf("%s=%s gave %v", test.setting.Variable, text, err)
			}
		}
	}
}

func TestLastOptionBeatsVariable(t *testing.T) {
	isolate(t)
	t.Setenv(Rank.Variable, "not even read")
	t.Setenv(Size.Variable, "8")
	if v := load(t, newGiven(Rank, "1"), newGiven(Rank, "2")); v.Rank != 2 || v.Size != 8 {
		t.Errorf("got rank %d of %d, want 2 of 8", v.Rank, v.Size)
	}
}

func TestUnknownVariableWarnsOnceWithTheNearestName(t *testing.T) {
	for name, nearest := range map[string]*Setting{
		"TUTTI_TRANSPORTS": Transport, "TUTTI_SILENCE": Silence, "TUTTI_SECERT": Secret,
		"TUTTI_HOSTID": HostID, "TUTTI_PORTS": Ports, "TUTTI_WORLD_SIZE": Size, "tutti_log": Log,
	} {
		t.Run(name, func(t *testing.T) {
			logged := isolate(t)
			t.Setenv(name, "swordfish")
			t.Setenv(Rank.Variable, "0")
			load(t)
			load(t)
			got := logged.String()
			if strings.Count(got, "\n") != 1 || !strings.Contains(got, "name="+name+" nearest="+nearest.Variable) || strings.Contains(got, "swordfish") {
				t.Errorf("logged %q, want one warning that suggests %s and has no value", got, nearest.Variable)
			}
		})
	}
}

func TestLogLevelDecidesWhatIsLogged(t *testing.T) {
	isolate(t)
	for text, least := range map[string]slog.Level{
		"": slog.LevelWarn, "Warning": slog.LevelWarn, "INFO": slog.LevelInfo, "debug": slog.LevelDebug, "off": slog.LevelError, "error": slog.LevelError,
	} {
		log := load(t, newGiven(Log, text)).Log
		for _, level := range []slog.Level{slog.LevelDebug, slog.LevelInfo, slog.LevelWarn} {
			if got := log.Enabled(t.Context(), level); got != (level >= least) {
				t.Errorf("with %q, %v is enabled: %v", text, level, got)
			}
		}
	}
}
