//! Cuts a text at `---` and `...` before it is parsed, so that a syntax error spoils only one document.

/// Each section that has content, with the number of its first line.
pub(super) fn split(text: &str) -> Vec<(usize, &str)> {
    let mut sections = Vec::new();
    let (mut start, mut first_line, mut offset, mut number) = (0, 1, 0, 1);
    let mut has_content = false;
    for line in text.split_inclusive(['\n', '\r']) {
        // Files joined with `cat` keep their byte order marks.
        let bare = line.trim_start_matches('\u{feff}');
        let after_marker = (bare.strip_prefix("---").or_else(|| bare.strip_prefix("...")))
            .filter(|rest| rest.chars().next().is_none_or(char::is_whitespace));
        if let Some(rest) = after_marker {
            if has_content {
                sections.push((first_line, &text[start..offset]));
            }
            (start, first_line, has_content) = (offset + line.len() - rest.len(), number, false);
        }
        let rest = after_marker.unwrap_or(bare);
        offset += line.len();
        number += usize::from(!(line.ends_with('\r') && text[offset..].starts_with('\n')));
        if !has_content {
            has_content =
                !(rest.trim().is_empty() || rest.trim_start().starts_with('#') || rest.starts_with("%YAML"));
            if !has_content {
                (start, first_line) = (offset, number);
            }
        }
    }
    if has_content {
        sections.push((first_line, &text[start..]));
    }
    sections.into_iter().map(|(line, section)| (line, section.trim_start_matches('\u{feff}'))).collect()
}
