/// One of `doctor`'s checks.
pub struct Finding {
    pub name: String,
    pub outcome: anyhow::Result<String>,
    /// If it fails.
    pub effect: &'static str,
    pub fix: &'static str,
}
