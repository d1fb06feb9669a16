//! Marks on the branches that the simulator exists to reach. A simulation fails if it has never reached one of them.

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::VariantArray)]
pub enum Mark {
    JobRecovered,
    CgroupJoinsItsRun,
    NamedFromHistory,
    NextJobTakesOverACgroup,
    OlderCgroupLeft,
    StaleCountsDropped,
    HalfSavedHandoverDropped,
    CgroupDisowned,
    JobsTakeTurns,
    JobMoved,
    CpusLent,
    ThawAwaitsTheScheduler,
    EvictionOverdue,
    OverdueJobKilled,
    PayloadKilled,
    PayloadAcquitted,
    SlowMountExcusesAJob,
    StormCapped,
    ClaimGranted,
}
