package scrub

import (
	"strings"
	"testing"
)

type example struct{ in, want string }

// check also requires that scrubbing a second time changes nothing.
func check(t *testing.T, examples []example) {
	t.Helper()
	for _, e := range examples {
		if got := Text(e.in); got != e.want {
			t.Errorf("Text(%#q)\n got %#q\nwant %#q", e.in, got, e.want)
		} else if again := Text(got); again != got {
			t.Errorf("Text(%#q) is %#q, and then %#q", e.in, got, again)
		}
	}
}

func TestOrdinaryDiagnosticsPassUnchanged(t *testing.T) {
	for _, s := range []string{
		"", "cuda_feature_not_built", "driver_runtime_failure", "device_unavailable", "unsupported_hardware",
		"kernel_specialization_unavailable", "invalid_input", "sm_90", "10 Gbit/s", "rxe0a:1", "[127.0.0.1 ::1]",
		"libcuda.so.1: cannot open shared object file: No such file or directory",
		"read/write", "I/O", "10.0.0.0/8", "(a+b)/2", "é/è", "../lib", "/", "a / b", `"/"`, "(/).", `a \\ b`,
		"tokenizer=x", "max_tokens=5", "secretary: x", "api_keys=3", "credentials are missing",
		"bad token", "bad token.", "bad token, retrying", "bad token\nretrying", "token=", "token=;a=1",
		`{"error":"bad token","rank":3}`, `{"arg":"token=","rank":"3"}`, `key "token" is missing`,
		`name="two words"`, "can't open, won't retry", `5" disk`, "Authorization: Bearer",
		"tcp://10.0.0.1:29500", "https://example.com/a/b", "env://", "a\xff\xfeb\x00",
	} {
		check(t, []example{{s, s}})
	}
}

func TestEveryKindOfPathIsReplacedInEveryPosition(t *testing.T) {
	for _, path := range []string{
		"/a", "/usr/lib/libcuda.so.1", "//a/b", "/a/", "/home/o'brien/a", "/données/é", "/a/\xff/b", "/a/b(1)/c",
		"/sys/0000:3b:00.0/x", `\\host\share\a`, `\\?\C:\a`, `C:\new\a.dll`, `c:/a/b`, `C:\\a\\b`, `\/a\/b`,
		"~/.ssh/id_rsa", "home/u/.aws/credentials", "o'brien/.ssh/id", `u\.ssh\id`, `C:\Program Files (x86)\a`,
	} {
		for _, form := range []string{
			"%", "open % failed", "open %: no such file", "see %.", "lib=%", "lib:%", "lib: %", "lib = %", "--lib=% -v",
			"(%)", "[% %]", "{%}", "<%>", "'%'", `"%"`, "`%`", "a=%,b=%;c=1", "a\n%\r\nb", `lib:"%"`,
			`{"lib":"%"}`, `{ "lib" : "%", "n" : 1 }`, `{"a":{"b":["%","%"]}}`, `{"e":"open %: denied"}`,
		} {
			check(t, []example{{strings.ReplaceAll(form, "%", path), strings.ReplaceAll(form, "%", pathMark)}})
		}
	}
}

func TestAPathEndsWhereAReaderWouldEndIt(t *testing.T) {
	check(t, []example{
		{`open lib="/opt/my libs/a.so" failed;HF_TOKEN=t1`, `open lib=<path> failed;HF_TOKEN=<redacted>`},
		{`lib='/opt/it's mine/a.so' failed`, `lib=<path> failed`},
		{`key="my dir/.ssh/id rsa" failed`, `key=<path> failed`},
		{`dir="C:\my dir\" failed`, `dir=<path> failed`},
		{`can't open '/a b/c', won't retry`, `can't open '<path>', won't retry`},
		{`{"lib":"/a \"b\" c\\","n":1}`, `{"lib":"<path>","n":1}`},
		{`{"lib":"\\\\host\\my share\\","n":1}`, `{"lib":"<path>","n":1}`},
		{`{"e":"lib=\"/a b/c\" failed"}`, `{"e":"lib=<path> failed"}`},
		{`{"e":"tried\n/a/b\nand failed"}`, `{"e":"tried\n<path>\nand failed"}`},
		{`{"e":"/a b/c.so: no such file"}`, `{"e":"<path>: no such file"}`},
		{`msg="read /u/.ssh/id twice"`, `msg="read <path> twice"`},
		{"lib=\"/a b/c\nnext line", "lib=<path>\nnext line"},
		{`open /my\ libs/a.so failed`, `open <path> failed`},
		{`copy C:\a to D:\b`, `copy <path> to <path>`},
		{"open /run/secret: no such file", "open <path>: no such file"},
		{"dlopen(/a/b):failed", "dlopen(<path>):failed"},
		{"PATH=/a:/b rank=1", "PATH=<path> rank=1"},
		{"/a/b:rank=1", "<path>:rank=1"},
		{"cc -I/a/b 2>/dev/null", "cc -I<path> 2><path>"},
		{"loading.../a/b", "loading...<path>"},
		{"file:///a/b https://u:pw@host/a", "file:<path> https:<path>"},
		{"\xff/a/b \xfe", "\xff<path> \xfe"},
	})
}

func TestEverySecretKeyLosesItsValueInEveryForm(t *testing.T) {
	for _, key := range []string{
		"token", "HF_TOKEN", "accessToken", "Password", "db.password", "secret", "credential", "authorization",
		"api_key", "X-Api-Key", "ACCESS-KEY", "secret_key", "my_secret_name", "MY-API-KEY-2", "aws_access_key_id",
	} {
		for _, form := range []string{
			"@=%", "@ = %", "@:%", "@: %", "@ : %", "--@ %", "--@=% -v", "@ %", "@\t%", "a @=% b", "@=%: denied",
			"a=1,@=%,b=2", "a=1;@:%;b=2", "(@=%)", "[@ %]", `"@=%"`, "'@: %'", `@: "%"`, "--@ '%'", "@ => %",
			`{"@":"%"}`, `{ "@" : "%" }`, `{"@":%,"n":1}`, `{"a":[{"@":%}]}`, "{\"@\":\n\"%\"}", "{'@': '%'}",
			`{"e":"{\"@\":\"%\"}"}`, `["--@", "%"]`, `env["@"] = %`, "a\n@=%\r\nb", "@:\n  %\nb",
		} {
			for _, value := range []string{"t1", "12345", "-1.5e3", "a/b+c==", "/a/b", "it's", "p@$$:w0rd!", "\xff1"} {
				check(t, []example{{
					strings.NewReplacer("@", key, "%", value).Replace(form),
					strings.NewReplacer("@", key, "%", secretMark).Replace(form),
				}})
			}
		}
	}
}

func TestASecretIsReplacedWhole(t *testing.T) {
	check(t, []example{
		{`password="a b,c;d" next`, `password=<redacted> next`},
		{`password = 'it's "a" b' next`, `password = <redacted> next`},
		{`password='a''b c' next`, `password=<redacted> next`},
		{`password=a)b"c&d=e next`, `password=<redacted> next`},
		{`password=(a)b next`, `password=(<redacted>)<redacted> next`},
		{`password=secret next`, `password=<redacted> next`},
		{`{"token":"a\" b","n":1}`, `{"token":"<redacted>","n":1}`},
		{`{"token":"a\\","n":1}`, `{"token":"<redacted>","n":1}`},
		{`{"e":"token=\"a \\\" b\\\\\" c"}`, `{"e":"token=<redacted> c"}`},
		{`{"e":"token=a\npassword: b\nc"}`, `{"e":"token=<redacted>\npassword: <redacted>\nc"}`},
		{`{"token":["a b",7],"n":1}`, `{"token":["<redacted>",<redacted>],"n":1}`},
		{`{"secret": {"a": {"b": "}"}}, "n": 1}`, `{"secret": {"a": {"b": "<redacted>"}}, "n": 1}`},
		{"secret=\"a\nb\" next", "secret=<redacted> next"},
		{"token=\"a b\nnext line", "token=<redacted>\nnext line"},
		{"token=[a\nnext line", "token=[<redacted>\nnext line"},
		{`{"token":"a b`, `{"token":"<redacted>`},
		{`{"e":"token='a b","n":1}`, `{"e":"token=<redacted>","n":1}`},
		{"X-Auth-Token: Bearer a b", "X-Auth-Token: <redacted> b"},
	})
}

func TestOneValueDoesNotHideTheKeyOfTheNext(t *testing.T) {
	check(t, []example{
		{`secret token: a`, `secret <redacted>: <redacted>`},
		{`--token --password a`, `--token <redacted> <redacted>`},
		{`token=a&password="b c"`, `token=<redacted>&password=<redacted>`},
		{`bad token lib="/a b/c" next`, `bad token <redacted> next`},
		{`/a\ --token b`, `<path> --token <redacted>`},
		{`bad token HF_TOKEN=a`, `bad token HF_TOKEN=<redacted>`},
		{`/a/b:token: c`, `<path>:token: <redacted>`},
		{`"/a/b password: c"`, `"<path>"`},
		{`say "oops token="a b" next`, `say "oops token=<redacted> next`},
		{"token=\"a\n\"password\": \"b\"", `token=<redacted>: "<redacted>"`},
	})
}

func TestAuthorizationKeepsItsSchemeAndLosesTheCredential(t *testing.T) {
	for _, form := range []string{
		"Authorization: Bearer % next", "authorization:bearer %", "AUTHORIZATION:  BASIC  %\r\nHost: a",
		"Proxy-Authorization: Basic %,a=1", "-H 'Authorization: Bearer %' -v", `-H "Authorization:Basic %" -v`,
		`{"Authorization":"Bearer %"}`, `{"authorization": "Basic %", "n": 1}`, `Authorization: "Bearer %"`,
		`Authorization: Bearer "%"`, `"Authorization": Bearer %`, "authorization=Bearer %", "Authorization: % next",
		"map[Authorization:[Bearer %]]", `{"Authorization":["Bearer %"]}`,
	} {
		check(t, []example{{strings.ReplaceAll(form, "%", "dTpw/+1=="), strings.ReplaceAll(form, "%", secretMark)}})
	}
	check(t, []example{
		{`authorization="Bearer a" next`, `authorization=Bearer <redacted> next`},
		{"Authorization: Digest user=\"a\", response=\"b\"\nHost: c", "Authorization: <redacted>\nHost: c"},
		{"-H 'Authorization: Token a' -v", "-H 'Authorization: <redacted>' -v"},
	})
}
