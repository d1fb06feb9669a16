use serde::{Deserialize, Serialize};

/// A file system on which jobs' operations and waits are counted.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct WatchedMount {
    pub mount: String,
    /// As the mount table has them, such as `server:/home` and `nfs4`.
    pub source: String,
    pub kind: String,
}

/// One that a running job has used.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MountView {
    #[serde(flatten)]
    pub watched: WatchedMount,
    /// Those that have done so in the last moments.
    pub jobs: usize,
    /// Those of them that spend most of their time waiting for it.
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
