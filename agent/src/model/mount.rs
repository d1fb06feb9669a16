use serde::{Deserialize, Serialize};

/// A file system on which jobs' operations and waits are counted.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct WatchedMount {
    pub mount: String,
    /// The source and the kind are as the mount table has them, such as `server:/home` and `nfs4`.
    pub source: String,
    pub kind: String,
}

/// A watched mount that a running job has used.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MountView {
    #[serde(flatten)]
    pub watched: WatchedMount,
    /// How many jobs have used the mount in the last moments.
    pub jobs: usize,
    /// How many of those jobs spend most of their time waiting for it.
    pub waiting_jobs: usize,
    pub slow: bool,
}

impl MountView {
    pub fn slowness(&self) -> String {
        let Self { watched: WatchedMount { mount, source, .. }, jobs, waiting_jobs, .. } = self;
        format!(
            "{mount} ({source}) is slow: {waiting_jobs} of the {jobs} jobs that use it mostly wait, and none is blamed."
        )
    }
}
