# Each target installs what a fresh Debian machine lacks. docs/contributing/testing.md describes them.
export PATH := $(PATH):$(HOME)/.cargo/bin
TARGET := $(or $(CARGO_TARGET_DIR),target)
CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/slotguard
PYTHON := $(CACHE)/python/bin
SCRIPTS := .ci/run $(wildcard scripts/* packaging/*.sh tests/programs/*.sh) \
	$(addprefix tests/guest/,bootstrap-arm64 build-image build-modules build-release build-systemtap fetch-kernel) \
	$(addprefix tests/guest/,join-network keep-hooks kernels run set-up-root start-slurm)
# $(call in_guest,SUITE) runs one test binary, one test at a time. Filters may follow.
in_guest = cargo test --locked --release --workspace --config 'target."cfg(unix)".runner="$(CURDIR)/tests/guest/run"' \
	$(if $(filter arm64,$(GUEST_IMAGE)),--target $(ARM64)) --test $(1) -- --test-threads=1 -Zunstable-options --report-time --color=never
GUEST_SUITES := $(addprefix --test ,guest advice fleet kinds outcomes programs slurm slurm_nodes soak)
# CONDOR=25 takes the guest with current HTCondor, and SLURM=26 the one with current Slurm.
SLURM_IMAGE := slurm$(or $(SLURM),24)
export GUEST_IMAGE ?= condor$(or $(CONDOR),23)
ARM64 := aarch64-unknown-linux-gnu
ifneq ($(shell uname -m),aarch64)
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER := aarch64-linux-gnu-gcc
export PKG_CONFIG_aarch64_unknown_linux_gnu := aarch64-linux-gnu-pkg-config
endif
say = @printf '==> %s\n' '$(1)'

.NOTPARALLEL:
.PHONY: build package check test test-all lint unit-test guest guest-test pool-test programs-test soak-test kinds-test
.PHONY: mutants node-test outcomes-test machine-test simulate upgrade-test slow-test kernel-test install-test guest-shell demo bench traces
.PHONY: advice-test advised-test browser-test fleet-test job-ads modules-test package-arm64 slurm-test slurm-nodes-test

build:
	@scripts/setup build
	$(call say,building $(TARGET)/release/slotguard with the probes inside)
	cargo build --locked --release --workspace $(ALSO_BUILD)

package: build
	@scripts/setup package
	@scripts/package

# On an arm64 machine, `make package` does the same.
package-arm64: build
	@scripts/setup arm64 package
	$(call say,cross-compiling for arm64)
	cargo build --locked --release --workspace --target $(ARM64) --lib --bins --test guest
	@scripts/package arm64

check: lint unit-test

# The guest's image is mostly waiting for packages, so it is built meanwhile. Building a test with the binaries
# gives the libraries the features that tests add, which saves compiling them twice.
test:
	@scripts/setup guest
	@tests/guest/build-image > /dev/null 2>&1 &
	@$(MAKE) --no-print-directory build check guest-test ALSO_BUILD='--lib --bins --test guest'

# SUITES="soak kinds-25" runs only those. What the suites share is built first, since they run side by side.
test-all:
	@scripts/setup browser guest lint
	@$(MAKE) --no-print-directory package ALSO_BUILD='--lib --bins $(GUEST_SUITES) --test browser'
	@scripts/test-all $(SUITES)

lint:
	@scripts/setup build lint
	$(call say,checking format and lints)
	cargo fmt --all --check
	shellcheck --external-sources $(SCRIPTS)
	$(PYTHON)/ruff check --no-cache dashboards
	$(PYTHON)/mypy --strict --cache-dir /dev/null dashboards/test_model.py
	cargo clippy --locked --release --workspace --all-targets $(GUEST_SUITES) --test browser -- -D warnings
	RUSTC_BOOTSTRAP=1 RUSTFLAGS='--cfg=bpf_target_arch="$(shell uname -m)"' cargo clippy --locked --package slotguard-ebpf \
		--features probes --profile probes --target bpfel-unknown-none -Zbuild-std=core -- -D warnings
	cargo run --quiet --locked --package slotguard-lint

# Optimising the agent for its unit tests would take ten times as long as running them.
unit-test:
	@scripts/setup build lint
	$(call say,running the tests that need no guest)
	cargo test --locked --release --workspace --config profile.release.package.slotguard.opt-level=0
	$(PYTHON)/python dashboards/test_model.py
	$(CACHE)/prometheus/usr/bin/promtool test rules dashboards/rules.test.yml

browser-test: build
	@scripts/setup browser
	$(call say,showing the web pages in Chromium)
	cargo test --locked --release --workspace --test browser

# MUTANTS=200 is the size of the sample, and SEED=1 chooses it.
mutants:
	@scripts/setup build mutants
	@scripts/mutants $(or $(MUTANTS),200) $(or $(SEED),1)

# SEEDS=n runs that many. SEED=n replays one, and prints every input and effect.
simulate:
	@scripts/setup build
	$(call say,simulating nodes)
	SEEDS=$(or $(SEEDS),2000) SEED=$(SEED) cargo test --locked --release --package slotguard --lib \
		--config profile.release.package.slotguard.opt-level=1 --config profile.release.package.slotguard.overflow-checks=true \
		simulator::random $(if $(SEED),-- --nocapture)

guest: build
	@scripts/setup guest

POOL_TESTS := pool:: pool_disk:: pool_eviction:: pool_health:: pool_lives:: pool_monitoring:: pool_placement:: \
	pool_policy:: pool_relay:: pool_reports:: pool_starts:: gpus::jobs_have
# These take long, and most vary what a quicker test shows. They are left to test-all.
SLOW_TESTS := bombs::the_tracepoint_alone daemon::a_job_whose_execs faults::a_cpuset honest::deep_recursion \
	honest::thousands_of_short honest::wide_xargs gpus::jobs_have idle::each_share network::segments hooks::the_general memory::a_mapped_file \
	hooks::reads_on_nfs hooks::an_inlined memory::a_peak memory::huge memory::lazily memory::shared memory::swapped mounts::a_wait_for_a_page \
	mounts::a_mount_that mounts::a_storm placement::a_borrowed package:: pool::requeue_sends \
	pool::a_job_is_unguarded pool_disk::a_shared_volume pool_eviction::explain_names pool_placement::open_mpi \
	pool_policy:: pool_relay:: pool_reports::an_ pool_starts::a_node_that_fails pool_starts::a_start_that
IN_POOL_GUEST = GUEST_QUICK=1 GUEST_SHAPE=smt $(call in_guest,guest)
NODE_TESTS = GUEST_QUICK=1 $(call in_guest,guest) $(addprefix --skip=,$(POOL_TESTS) modules:: package:: upgrade::)

# TEST=name runs only the tests whose names contain it. Otherwise the pool's tests, which take as long as the rest, get a
# second guest.
guest-test: guest package
	$(call say,running the end-to-end tests in the guest)
ifdef TEST
	GUEST_QUICK=1 $(call in_guest,guest) $(TEST)
else
	$(IN_POOL_GUEST) $(POOL_TESTS) $(addprefix --skip=,$(SLOW_TESTS)) > $(TARGET)/pool-tests.log 2>&1 & pool=$$!; \
	$(NODE_TESTS) $(addprefix --skip=,$(SLOW_TESTS)); rest=$$?; \
	wait $$pool; pool=$$?; cat $(TARGET)/pool-tests.log; [ $$rest$$pool = 00 ]
endif

node-test: guest
	$(call say,running the tests that need no HTCondor in the guest)
	$(NODE_TESTS)

slow-test: guest package
	$(call say,running the slow end-to-end tests in the guest)
	GUEST_QUICK=1 GUEST_SHAPE=smt $(call in_guest,guest) $(SLOW_TESTS)

outcomes-test: guest
	$(call say,running the same jobs with and without slotguard in the guest)
	GUEST_QUICK=1 GUEST_SHAPE=smt $(call in_guest,outcomes)

pool-test: guest package
	$(call say,running the tests that need HTCondor in the guest)
	$(IN_POOL_GUEST) $(or $(TEST),package:: $(POOL_TESTS))

kinds-test: guest
	$(call say,running each kind of job and site in the guest)
	GUEST_IMAGE=$(if $(filter 25,$(CONDOR)),condor25,kinds23) GUEST_QUICK=1 GUEST_SHAPE=smt GUEST_TIMEOUT=7200 \
		$(call in_guest,kinds) --skip=machines:: $(if $(filter 25,$(CONDOR)),,--skip=from_25) $(TEST)

# Linux 6.1, since a later one makes no room for more CPUs than the firmware lists.
machine-test: guest
	$(call say,imitating a large node and an older one in the guest)
	GUEST_KERNEL=$$(tests/guest/fetch-kernel bookworm) GUEST_BOOT='possible_cpus=512 psi=0' \
		$(call in_guest,kinds) --show-output machines::

upgrade-test: guest
	$(call say,upgrading from the last release in the guest)
	GUEST_INPUT=$$(tests/guest/build-release 6552acd) $(IN_POOL_GUEST) upgrade::

modules-test: guest
	$(call say,counting on ZFS and on an unknown file system in the guest)
	GUEST_INPUT=$$(tests/guest/build-modules) GUEST_QUICK=1 $(call in_guest,guest) modules::

programs-test: guest
	$(call say,running real programs as jobs in the guest)
	GUEST_IMAGE=programs GUEST_QUICK=1 GUEST_SHAPE=smt $(call in_guest,programs) --skip=advised:: $(TEST)

# HALF=first or HALF=second runs only those programs.
advised-test: guest
	$(call say,following the advice for real programs in the guest)
	GUEST_IMAGE=programs GUEST_QUICK=1 GUEST_SHAPE=smt GUEST_TIMEOUT=7200 $(call in_guest,programs) --nocapture advised::$(HALF)

advice-test: guest
	$(call say,running jobs to their ends on default timers in the guest)
	GUEST_QUICK=1 GUEST_SHAPE=smt $(call in_guest,advice) --nocapture $(TEST)

fleet-test: guest package
	$(call say,running a pool of three guests with tokens and default timers)
	GUEST_NODES=2 GUEST_QUICK=1 GUEST_SHAPE=smt $(call in_guest,fleet) --nocapture $(TEST)

slurm-test: guest
	$(call say,running the tests that need Slurm in the guest)
	GUEST_IMAGE=$(SLURM_IMAGE) GUEST_QUICK=1 GUEST_SHAPE=smt $(call in_guest,slurm) $(if $(filter 26,$(SLURM)),--skip=both_schedulers) $(TEST)

slurm-nodes-test: guest package
	$(call say,running a Slurm cluster of three guests with and without the package)
	GUEST_IMAGE=$(SLURM_IMAGE) GUEST_NODES=2 GUEST_QUICK=1 GUEST_SHAPE=smt $(call in_guest,slurm_nodes) --nocapture $(TEST)

soak-test: guest
	$(call say,running the fault and scale tests in the guest)
	GUEST_BOOT=norandmaps $(call in_guest,soak) $(TEST)

# KERNELS="6.1 no-lsm" runs only those.
kernel-test: guest
	@tests/guest/kernels $(KERNELS)

install-test:
	@scripts/setup build
	@scripts/test-cargo-install

guest-shell: guest
	@tests/guest/run

# KEEP=1 leaves the pool up. NODES=2 gives it that many execute nodes, each a guest of its own.
# SCHEDULER=slurm runs it on Slurm.
demo: guest $(if $(NODES),package)
	$(if $(filter-out 2 3 4,$(NODES)),$(error NODES must be 2, 3 or 4))
	$(if $(filter-out htcondor slurm,$(SCHEDULER)),$(error SCHEDULER must be htcondor or slurm))
	$(if $(and $(NODES),$(filter slurm,$(SCHEDULER))),$(error the demo on Slurm has one node))
	@$(if $(filter slurm,$(SCHEDULER)),GUEST_IMAGE=$(SLURM_IMAGE)) $(if $(NODES),GUEST_NODES=$(NODES) GUEST_QUICK=1 GUEST_SHAPE=smt) \
		$(if $(KEEP),GUEST_INTERACTIVE=1 $(if $(NODES),,GUEST_PORT=9765)) tests/guest/run $(TARGET)/release/demo \
		$(if $(KEEP),--keep) $(if $(filter slurm,$(SCHEDULER)),--slurm)

# CASES="calls jobs" runs only those. HERE=1 measures the time of calls and jobs on this machine, as root.
# SYSTEMTAP=1 adds that peer in the guest.
CASES := $(if $(HERE),calls jobs,placement ads calls fallbacks jobs tree mounts agent active disk start node48 node256 \
	slurm48 lending storm pool bomb prometheus collector)
COUNTED := $(filter calls jobs tree mounts agent active disk start,$(CASES))
WHOLE_NODES := $(filter node48 node256 slurm48,$(CASES))
TIMED := $(filter lending storm pool,$(CASES))
ON_INSTRUCTION_CLOCK := $(if $(SYSTEMTAP),GUEST_INPUT=$$(tests/guest/build-systemtap)) GUEST_CLOCK=instructions \
	GUEST_TIMEOUT=7200 tests/guest/run
FLEET_BENCH := cargo bench --locked --workspace --bench fleet --
bench: $(if $(HERE),build,guest)
ifdef HERE
	PATH=$(abspath $(TARGET))/release:$$PATH bench $(COUNTED)
else
	$(if $(filter placement,$(CASES)),cargo bench --locked --workspace --bench placement)
	$(if $(filter prometheus,$(CASES)),scripts/setup lint && $(FLEET_BENCH) prometheus $(CACHE)/prometheus/usr/bin/prometheus)
	$(if $(filter collector,$(CASES)),$(FLEET_BENCH) pushes $(abspath $(TARGET))/updates && \
		GUEST_INPUT=$(TARGET)/updates GUEST_CLOCK=instructions GUEST_TIMEOUT=7200 tests/guest/run $(TARGET)/release/bench collector)
	$(if $(filter ads,$(CASES)),PATH=$(abspath $(TARGET))/release:$$PATH bench ads)
	$(if $(COUNTED),$(ON_INSTRUCTION_CLOCK) $(TARGET)/release/bench $(if $(SYSTEMTAP),--systemtap /share/peer.ko) $(COUNTED))
	$(if $(filter fallbacks,$(CASES)),GUEST_INPUT=$$(tests/guest/build-modules) GUEST_CLOCK=instructions \
		tests/guest/run $(TARGET)/release/bench fallbacks)
	$(foreach node,$(WHOLE_NODES),$(if $(filter slurm%,$(node)),GUEST_IMAGE=$(SLURM_IMAGE)) \
		$(ON_INSTRUCTION_CLOCK) $(TARGET)/release/bench $(node) &&) true
	$(if $(TIMED),GUEST_PARALLEL=1 tests/guest/run $(TARGET)/release/bench $(TIMED))
	$(if $(filter bomb,$(CASES)),GUEST_PARALLEL=1 GUEST_SHAPE=small tests/guest/run $(TARGET)/release/bench bomb)
endif

# TRACE=name records only those whose names contain it.
traces: guest
	GUEST_OUTPUT=tests/traces tests/guest/run $(TARGET)/release/traces $(TRACE)
	GUEST_OUTPUT=$(CURDIR)/tests/traces $(MAKE) --no-print-directory programs-test TEST=$(TRACE)

job-ads:
	GUEST_OUTPUT=$(CURDIR)/tests/job_ads/$(or $(CONDOR),23) $(MAKE) --no-print-directory advice-test TEST=states::
	GUEST_OUTPUT=$(CURDIR)/tests/job_ads/slurm $(MAKE) --no-print-directory slurm-test SLURM=26 TEST=reports::advice
	GUEST_OUTPUT=$(CURDIR)/tests/job_ads/slurm $(MAKE) --no-print-directory slurm-nodes-test TEST=summed
