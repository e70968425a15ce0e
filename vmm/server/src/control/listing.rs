//! The list of sandboxes, and its filters.

use jiff::Timestamp;
use percent_encoding::percent_decode_str;

use super::describe::detail;
use super::paging::page;
use crate::app::App;
use crate::fault::{Result, invalid, unsupported};
use crate::http::{Reply, Request};
use crate::sandboxes::Record;

pub(super) fn list(app: &App, request: &Request) -> Result<Reply> {
    let metadata = parse_metadata(request.query("metadata").unwrap_or_default())?;
    let states = Vec::from_iter(request.query_all("state").flat_map(|it| it.split_terminator(',')));
    if !states.iter().all(|state| ["running", "paused"].contains(state)) {
        return invalid("state is running, paused or both");
    }
    let started_after = request.parse_query::<Timestamp>("startedAfter")?;
    // A snapshot's id ends so.
    let template = request.query("template").map(|name| name.trim_end_matches(":default"));
    if template.is_some_and(|name| name.contains(':')) {
        return unsupported("listing by a template's tag");
    }
    let is_wanted = |record: &Record| {
        let (terms, state) = (&record.terms, if record.is_paused() { "paused" } else { "running" });
        (states.is_empty() || states.contains(&state))
            && started_after.is_none_or(|time| record.started >= time)
            && template
                .is_none_or(|it| terms.template_id == it || terms.alias.as_deref() == Some(it))
            && metadata.iter().all(|(key, value)| terms.metadata.get(key) == Some(value))
    };
    let all = app.sandboxes.all().into_iter().map(|entry| (entry.record(), entry));
    page(
        request,
        all.filter(|(record, _)| is_wanted(record)),
        |(record, _)| (record.started, &record.id),
        |(record, entry)| (!entry.has_stopped()).then(|| detail(app, record)),
    )
}

/// The SDKs percent-encode each key and value, make a query of those, and send that as one value.
fn parse_metadata(filter: &str) -> Result<Vec<(String, String)>> {
    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let parse = |pair: &str| match pair.split_once('=') {
        Some((key, value)) => Ok((decode(&decode(key)), decode(&decode(value)))),
        None => invalid("the metadata filter is KEY=VALUE&KEY=VALUE"),
    };
    filter.split_terminator('&').map(parse).collect()
}

#[cfg(test)]
mod tests {
    use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

    use super::parse_metadata;

    #[test]
    fn fuzz_e2b_metadata() {
        calve_fuzz::check(&["a%2520b=c%2526&é=100%+".into()], 5000, |input| {
            let text = String::from_utf8_lossy(input).into_owned();
            let _ = parse_metadata(&text);
            let encode = |text: &str| utf8_percent_encode(text, NON_ALPHANUMERIC).to_string();
            let twice = encode(&encode(&text));
            assert_eq!(
                parse_metadata(&format!("{twice}={twice}")).unwrap(),
                [(text.clone(), text)]
            );
        });
    }
}
