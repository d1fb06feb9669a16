# Each target installs what a fresh Debian machine lacks. README.md describes them.
export PATH := $(PATH):$(HOME)/.cargo/bin
TARGET := $(or $(CARGO_TARGET_DIR),target)
PYTHON := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/slotguard/python/bin
SCRIPTS := .ci/run $(wildcard scripts/* packaging/*.sh) $(addprefix tests/guest/,build-image build-systemtap fetch-kernel kernels run)
IN_GUEST := cargo test --locked --release --workspace --config 'target."cfg(unix)".runner="$(CURDIR)/tests/guest/run"'
# With each program at a fixed address, the emulator reuses its translations. The bombs keep a real node's random ones.
IN_QUICK_GUEST := GUEST_BOOT=norandmaps $(IN_GUEST)
say = @printf '==> %s\n' '$(1)'

.NOTPARALLEL:
.PHONY: build package test lint unit-test guest guest-test soak-test kernel-test install-test guest-shell demo bench traces

build:
	@scripts/setup build
	$(call say,building $(TARGET)/release/slotguard with the probes inside)
	cargo build --locked --release --workspace $(ALSO_BUILD)

package: build
	@scripts/setup package
	@scripts/package

# The guest's image is mostly waiting for packages, so it is built meanwhile. Building the tests with the binaries
# saves compiling the agent twice.
test:
	@scripts/setup guest
	@tests/guest/build-image > /dev/null 2>&1 &
	@$(MAKE) --no-print-directory lint unit-test guest-test ALSO_BUILD='--bins --tests'

lint:
	@scripts/setup build lint
	$(call say,checking format and lints)
	cargo fmt --all --check
	shellcheck --external-sources $(SCRIPTS)
	$(PYTHON)/ruff check --no-cache dashboards
	$(PYTHON)/mypy --strict --cache-dir /dev/null dashboards/test_model.py
	cargo clippy --locked --release --workspace --all-targets --test guest --test soak -- -D warnings
	RUSTC_BOOTSTRAP=1 RUSTFLAGS='--cfg=bpf_target_arch="x86_64"' cargo clippy --locked --package slotguard-ebpf \
		--features probes --profile probes --target bpfel-unknown-none -Zbuild-std=core -- -D warnings

unit-test: build
	@scripts/setup lint
	$(call say,running the tests that need no guest)
	cargo test --locked --release --workspace
	$(PYTHON)/python dashboards/test_model.py

guest: build
	@scripts/setup guest

# TEST=name runs only the tests whose names contain it. Otherwise the bombs, whose peaks depend on the emulator's speed,
# run alone; then the pool's tests, which mostly wait for HTCondor, get a second guest beside the rest.
SECOND_GUEST := pool:: pool_disk:: pool_eviction:: pool_monitoring:: pool_placement:: pool_policy::
guest-test: guest package
	$(call say,running the end-to-end tests in the guest)
	$(IN_GUEST) --test guest -- --test-threads=1 $(or $(TEST),bombs::)
ifndef TEST
	$(IN_QUICK_GUEST) --test guest -- --test-threads=1 $(SECOND_GUEST) > $(TARGET)/pool-tests.log 2>&1 & pool=$$!; \
	$(IN_QUICK_GUEST) --test guest -- --test-threads=1 $(addprefix --skip=,bombs:: $(SECOND_GUEST)); rest=$$?; \
	wait $$pool; pool=$$?; cat $(TARGET)/pool-tests.log; [ $$rest$$pool = 00 ]
endif

soak-test: guest
	$(call say,running the fault and scale tests in the guest)
	$(IN_QUICK_GUEST) --test soak -- --test-threads=1 $(TEST)

# KERNELS="6.1 no-lsm" runs only those.
kernel-test: guest
	@tests/guest/kernels $(KERNELS)

install-test:
	@scripts/setup build
	@scripts/test-cargo-install

guest-shell: guest
	@tests/guest/run

# KEEP=1 leaves the pool up.
demo: guest
	@$(if $(KEEP),GUEST_INTERACTIVE=1 GUEST_PORT=9765) tests/guest/run $(TARGET)/release/demo $(if $(KEEP),--keep)

# CASES="calls jobs" runs only those. HERE=1 measures the time of calls and jobs on this machine, as root.
# SYSTEMTAP=1 adds that peer in the guest.
CASES := $(if $(HERE),calls jobs,placement calls jobs agent disk wrapper lending pool)
COUNTED := $(filter calls jobs agent disk wrapper,$(CASES))
TIMED := $(filter lending pool,$(CASES))
ON_INSTRUCTION_CLOCK := $(if $(SYSTEMTAP),GUEST_INPUT=$$(tests/guest/build-systemtap)) GUEST_CLOCK=instructions \
	GUEST_TIMEOUT=7200 tests/guest/run
bench: $(if $(HERE),build,guest)
ifdef HERE
	PATH=$(abspath $(TARGET))/release:$$PATH bench $(COUNTED)
else
	$(if $(filter placement,$(CASES)),cargo bench --locked --workspace --bench placement)
	$(if $(COUNTED),$(ON_INSTRUCTION_CLOCK) $(TARGET)/release/bench $(if $(SYSTEMTAP),--systemtap /share/peer.ko) $(COUNTED))
	$(if $(TIMED),tests/guest/run $(TARGET)/release/bench $(TIMED))
endif

# TRACE=name records only those whose names contain it.
traces: guest
	GUEST_OUTPUT=tests/traces tests/guest/run $(TARGET)/release/traces $(TRACE)
