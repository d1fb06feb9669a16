/// Keeps text that a job chose from steering a terminal or starting a line of its own.
pub fn printable(text: &str) -> String {
    text.chars().map(|character| if character.is_control() { '?' } else { character }).collect()
}
