/// Keeps text that a job chose from steering a terminal or starting a line of its own.
pub fn printable(text: &str) -> String {
    text.chars().map(|character| if character.is_control() { '?' } else { character }).collect()
}

/// The first few, and how many more.
pub fn in_brief(names: &[&str]) -> String {
    match names.split_at_checked(5) {
        Some((first, rest @ [_, ..])) => format!("{} and {} more", first.join(", "), rest.len()),
        _ => names.join(", "),
    }
}
