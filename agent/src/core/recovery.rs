//! Carries on from an earlier agent's records.

use super::{
    effect::Effect,
    job::Phase,
    member::Member,
    outbox::Need,
    record::{JobRecord, Record, RecordName, Records, Vacancy},
    review,
    state::State,
};
use crate::model::{Depth, Identity, JobKey, JobSpec};

pub fn recover(state: &mut State, records: Records) {
    state.verdicts.recover(&records.node);
    state.placements.recover(records.node.moves);
    state.store.note(RecordName::Node, Record::Node(records.node.into()));
    for (&id, record) in &records.cgroups {
        state.store.note(RecordName::Cgroup(id), Record::Cgroup(record.clone().into()));
        state.cgroups.recover(id, record.clone(), &mut state.out);
    }
    records.jobs.into_iter().for_each(|(key, record)| recover_job(state, key, record));
    for (id, record) in
        records.cgroups.into_iter().filter(|(id, _)| state.jobs.owner(*id).is_none()).collect::<Vec<_>>()
    {
        state.cgroups.set_vacancy(id, record.vacancy.or(Some(Vacancy::default())));
        review::vacant(state, id);
    }
}

fn recover_job(state: &mut State, key: JobKey, record: JobRecord) {
    state.store.note(RecordName::Job(key), Record::Job(record.clone().into()));
    state.out.need(key, Need::Review);
    // A crash can come between saving a cgroup's next job and saving that the last has left it. Then that happens again.
    let members = || state.jobs.iter().flat_map(|job| &job.members);
    if record.members.iter().any(|member| state.jobs.owner(member.cgroup).is_some())
        || record
            .past
            .first_pid
            .is_some_and(|pid| members().any(|member| member.has_arrival(pid, record.past.found_at)))
    {
        return;
    }
    let since = state.out.now.uptime;
    let phase = match (record.identity.is_some(), record.members.is_empty()) {
        (true, true) => Phase::Empty { since },
        (false, true) => Phase::EmptyUnnamed { since },
        (_, false) if record.past.began.is_none() => Phase::Starting,
        (true, false) => Phase::Recovered { since },
        (false, false) => Phase::Unnamed { since },
    };
    let identity = record.identity.unwrap_or(Identity { source: record.source, ..Identity::default() });
    state.jobs.add(key, phase, JobSpec { identity, ..JobSpec::default() }, record.past);
    state.jobs[key].sample.disk.peak_bytes = record.peak_disk_bytes;
    state.jobs[key].sample.memory = record.memory_peaks;
    state.verdicts.add(key, record.judgement);
    state.evictions.recover(key, record.evicting_since);
    state.placements.add(key, record.placement);
    state.permits.recover(key, record.permits);
    for membership in record.members {
        let (cgroup, path) = (membership.cgroup, membership.path.clone());
        state.cgroups.open(cgroup, &path, &mut state.out);
        state.cgroups.set_vacancy(cgroup, None);
        state.jobs.attach(key, Member::new(membership, since));
        state.out.push(Effect::Register { cgroup, from_birth: false });
        state.out.push(Effect::Describe { cgroup, path });
        state.out.read(cgroup, Depth::SetUp);
    }
    review::switch_mode(state, key);
}
