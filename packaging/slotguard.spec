Name: slotguard
Version: %{slotguard_version}
Release: 1
Summary: Measures and guards the jobs on an HTCondor execute node
License: MIT OR Apache-2.0

%description
Counts each job's forks, I/O and NUMA locality in the kernel, enforces cpusets
and limits, keeps disk usage live in the ClassAds and evicts runaways.

%install
cp -a %{tree}/. %{buildroot}

%post -f %{packaging}/after-install.sh

%preun -f %{packaging}/before-removal.sh

%files
%dir /etc/slotguard
%dir /etc/slotguard/config.d
%config(noreplace) /etc/slotguard/config.toml
/usr/bin/slotguard
/usr/lib/systemd/system/slotguard.service
/usr/lib/systemd/system/slotguard-pool.service
/usr/share/slotguard
%doc /usr/share/doc/slotguard
/usr/share/man/man1/*
/usr/share/bash-completion/completions/slotguard
/usr/share/fish/vendor_completions.d/slotguard.fish
/usr/share/zsh/site-functions/_slotguard
