//! Lets a loop log an error once instead of at every iteration.

use std::fmt::Display;

#[derive(Default)]
pub struct LastError(Option<String>);

impl LastError {
    /// Returns the error of `result`, unless the previous result had the same error.
    pub fn if_new(&mut self, result: Result<(), impl Display>) -> Option<&str> {
        let previous = std::mem::replace(&mut self.0, result.err().map(|error| error.to_string()));
        self.0.as_deref().filter(|_| self.0 != previous)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_is_new_again_after_another_or_after_a_success() {
        let mut last = LastError::default();
        let results = [Err("a"), Err("a"), Err("b"), Ok(()), Err("b")];
        let logged = results.map(|result| last.if_new(result).unwrap_or("-").to_owned());
        assert_eq!(logged, ["a", "-", "b", "-", "b"]);
    }
}
