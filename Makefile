# Builds the C library. It needs Go and a C compiler, and no CUDA.
#
#   make lib                      builds the library in build/
#   make install PREFIX=/opt/x    installs the library
#   make python                   puts the library, its headers and the command in python/tutti/lib, as pip would

PREFIX ?= /usr/local
BUILD ?= build
CFLAGS ?= -O2
GO ?= go
PYTHON_LIB ?= python/tutti/lib

lib := $(BUILD)/lib
headers := $(wildcard capi/include/*.h)

# The header that cgo generates declares no parameter const, so the shim has to discard that qualifier.
shim_flags := -std=gnu11 -Wall -Wextra -Wno-unused-parameter -Wno-discarded-qualifiers -fPIC -fvisibility=hidden -Icapi -I$(BUILD)/core

# $(call shim,NAME) links the C shim with NAME as its soname. It is linked twice, because only a library with NCCL's
# soname answers a dlopen of NCCL.
shim = rm -f "$(lib)/$(1)" && $(CC) $(shim_flags) $(CFLAGS) $(LDFLAGS) -shared -Wl,-soname,$(1) -Wl,-z,nodelete -o "$(lib)/$(1)" capi/shim/*.c -ldl -pthread

# $(call describe,PREFIX) prints the file for pkg-config.
describe = sed 's|@prefix@|$(1)|' capi/tutti.pc.in

.PHONY: lib install python clean

# This target always runs, and leaves it to Go's build cache to decide what is out of date.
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

# install replaces each file and does not write into it, so a running program that has the old one mapped is safe.
python: lib
	CGO_ENABLED=0 $(GO) build -buildvcs=false -trimpath -ldflags=-s -o "$(BUILD)/core/tutti" ./cmd/tutti
	install -d "$(PYTHON_LIB)/include"
	install -m 755 "$(lib)/libtutti.so" "$(lib)/libtutti-core.so" "$(BUILD)/core/tutti" "$(PYTHON_LIB)"
	install -m 644 $(headers) "$(PYTHON_LIB)/include"

clean:
	rm -rf "$(BUILD)/core" "$(BUILD)/include" "$(lib)"
