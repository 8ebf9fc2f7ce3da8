# The C library. It needs Go and a C compiler, and no CUDA.
#
#   make lib                      builds it in build/
#   make install PREFIX=/opt/x    installs it

PREFIX ?= /usr/local
BUILD ?= build
CFLAGS ?= -O2
GO ?= go

lib := $(BUILD)/lib
headers := $(wildcard capi/include/*.h)

# cgo declares no parameter const.
shim_flags := -std=gnu11 -Wall -Wextra -Wno-unused-parameter -Wno-discarded-qualifiers -fPIC -fvisibility=hidden -Icapi -I$(BUILD)/core

# $(call shim,NAME) links the shim under a name. Only one that has NCCL's as its own can stand in for it in a dlopen.
shim = rm -f "$(lib)/$(1)" && $(CC) $(shim_flags) $(CFLAGS) $(LDFLAGS) -shared -Wl,-soname,$(1) -Wl,-z,nodelete -o "$(lib)/$(1)" capi/shim/*.c -ldl -pthread

# $(call describe,PREFIX) prints the file for pkg-config.
describe = sed 's|@prefix@|$(1)|' capi/tutti.pc.in

.PHONY: lib install clean

# Go knows best what is out of date, so this always runs.
lib:
	mkdir -p "$(BUILD)/core" "$(BUILD)/include" "$(lib)/pkgconfig"
	CGO_ENABLED=1 $(GO) build -buildmode=c-shared -buildvcs=false -trimpath -ldflags=-s -o "$(BUILD)/core/libtutti-core.so" ./capi
	install -m 755 "$(BUILD)/core/libtutti-core.so" "$(lib)"
	$(call shim,libtutti.so)
	$(call shim,libnccl.so.2)
	ln -sf libnccl.so.2 "$(lib)/libnccl.so"
	install -m 644 $(headers) "$(BUILD)/include"
	$(call describe,$${pcfiledir}/../..) >"$(lib)/pkgconfig/tutti.pc"

to := $(DESTDIR)$(PREFIX)

install: lib
	install -d "$(to)/lib/pkgconfig" "$(to)/include"
	install -m 755 "$(lib)/libtutti.so" "$(lib)/libnccl.so.2" "$(lib)/libtutti-core.so" "$(to)/lib"
	ln -sf libnccl.so.2 "$(to)/lib/libnccl.so"
	install -m 644 $(headers) "$(to)/include"
	$(call describe,$(PREFIX)) >"$(to)/lib/pkgconfig/tutti.pc"

clean:
	rm -rf "$(BUILD)/core" "$(BUILD)/include" "$(lib)"
