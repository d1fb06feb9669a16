//! Lets a task that is tried again and again warn once for each cause.

#[derive(Default)]
pub struct LastFailure(Option<String>);

impl LastFailure {
    /// Takes the error of the latest try, if it had one. Gives its cause unless the try before had the same.
    pub fn note(&mut self, error: Option<anyhow::Error>) -> Option<&str> {
        let earlier = std::mem::replace(&mut self.0, error.map(|error| format!("{error:#}")));
        self.cause().filter(|_| self.0 != earlier)
    }

    /// `None` if the latest try went well.
    pub fn cause(&self) -> Option<&str> {
        self.0.as_deref()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cause_is_new_when_it_differs_from_that_of_the_try_before() {
        let mut failure = LastFailure::default();
        let tries = [None, Some("down"), Some("down"), Some("refused"), None, Some("refused")];
        let are_new = tries.map(|cause| failure.note(cause.map(anyhow::Error::msg)).is_some());
        assert_eq!(are_new, [false, true, false, true, false, true]);
    }
}
