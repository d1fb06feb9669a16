# Each target installs what a fresh Debian machine lacks. README.md describes them.
export PATH := $(PATH):$(HOME)/.cargo/bin
TARGET := $(or $(CARGO_TARGET_DIR),target)
SCRIPTS := .ci/run scripts/setup scripts/lib.sh tests/guest/build-image tests/guest/run
say = @printf '==> %s\n' '$(1)'

.NOTPARALLEL:
.PHONY: build test lint unit-test guest-test guest-shell demo guest

build:
	@scripts/setup build
	$(call say,building $(TARGET)/release/slotguard with the probes inside)
	cargo build --locked --release --workspace

test: lint unit-test guest-test

lint:
	@scripts/setup build lint
	$(call say,checking format and lints)
	cargo fmt --all --check
	shellcheck --external-sources $(SCRIPTS)
	cargo clippy --locked --workspace --all-targets --test guest -- -D warnings
	RUSTC_BOOTSTRAP=1 RUSTFLAGS='--cfg=bpf_target_arch="x86_64"' cargo clippy --locked --package slotguard-ebpf \
		--features probes --profile probes --target bpfel-unknown-none -Zbuild-std=core -- -D warnings

unit-test: build
	$(call say,running the tests that need no guest)
	cargo test --locked --release --workspace

guest: build
	@scripts/setup guest

# TEST=name runs only the tests whose names contain it.
guest-test: guest
	$(call say,running the end-to-end tests in the guest)
	cargo test --locked --release --workspace --test guest \
		--config 'target."cfg(unix)".runner="$(CURDIR)/tests/guest/run"' -- --test-threads=1 $(TEST)

guest-shell: guest
	@tests/guest/run

demo: guest
	@tests/guest/run $(TARGET)/release/demo
