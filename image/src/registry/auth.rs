//! The challenges by which a registry asks for credentials.

use std::collections::BTreeMap;

/// The parameters of the bearer challenge in a `WWW-Authenticate` header, by lower-case name.
pub(crate) fn bearer_challenge(header: &str) -> Option<BTreeMap<String, String>> {
    let mut parameters: Option<BTreeMap<_, _>> = None;
    let (mut in_quotes, mut is_escaped) = (false, false);
    let items = header.split(|c| {
        in_quotes ^= c == '"' && !is_escaped;
        is_escaped = in_quotes && c == '\\' && !is_escaped;
        c == ',' && !in_quotes
    });
    for item in items {
        let (words, value) = item.split_once('=').unwrap_or((item, ""));
        let words = words.trim().to_ascii_lowercase();
        // An item that has a word before its name starts another challenge.
        let name = match words.split_once(' ') {
            Some(_) if parameters.is_some() => break,
            Some(("bearer", name)) => {
                parameters = Some(BTreeMap::new());
                name.trim()
            }
            _ => &words,
        };
        if let Some(parameters) = &mut parameters {
            parameters.insert(name.to_owned(), unquote(value.trim()));
        }
    }
    parameters
}

fn unquote(value: &str) -> String {
    let Some(mut rest) = value.strip_prefix('"').map(str::chars) else { return value.into() };
    let next = || match rest.next()? {
        '"' => None,
        '\\' => rest.next(),
        other => Some(other),
    };
    std::iter::from_fn(next).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bearer_challenge_is_found_among_others() {
        let header = r#"Basic realm="\"", bearer Realm="a\",b=c", service=s, Other realm="y""#;
        let found: Vec<_> = bearer_challenge(header).unwrap().into_iter().collect();
        assert_eq!(found, [("realm".into(), "a\",b=c".into()), ("service".into(), "s".into())]);
        assert_eq!(bearer_challenge(r#"Basic realm="Bearer x""#), None);
    }
}
