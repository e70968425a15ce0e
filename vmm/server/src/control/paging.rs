//! Cuts a list into pages. A page's token is its last key, so a removal makes no page skip anything.

use hyper::StatusCode;
use jiff::Timestamp;
use serde_json::Value;

use crate::fault::{Result, invalid};
use crate::http::{Reply, Request};

const MAX_LEN: usize = 100;

/// `key` gives an item's time and id. The newest come first, unless the query says otherwise.
pub(super) fn page<T>(
    request: &Request,
    items: impl IntoIterator<Item = T>,
    key: impl Fn(&T) -> (Timestamp, &str),
    describe: impl Fn(&T) -> Option<Value>,
) -> Result<Reply> {
    let limit = match request.parse_query("limit")?.unwrap_or(MAX_LEN) {
        limit @ 1..=MAX_LEN => limit,
        _ => return invalid(format!("limit is from 1 to {MAX_LEN}")),
    };
    let is_ascending = match request.query("order") {
        Some("asc") => true,
        None | Some("desc") => false,
        Some(_) => return invalid("order is asc or desc"),
    };
    let token_of = |item: T| {
        let (time, id) = key(&item);
        (format!("{:020}-{id}", time.as_nanosecond()), item)
    };
    let mut items = Vec::from_iter(items.into_iter().map(token_of));
    items.sort_by(|(a, _), (b, _)| if is_ascending { a.cmp(b) } else { b.cmp(a) });
    if let Some(last) = request.query("nextToken") {
        if last.split_once('-').is_none_or(|(time, _)| time.parse::<u64>().is_err()) {
            return invalid("nextToken is not from this server");
        }
        items.retain(
            |(own, _)| if is_ascending { own.as_str() > last } else { own.as_str() < last },
        );
    }
    let mut described = items.iter().filter_map(|(token, item)| Some((token, describe(item)?)));
    let (tokens, page): (Vec<_>, Vec<_>) = described.by_ref().take(limit).unzip();
    let reply = Reply::json(StatusCode::OK, &page.into());
    Ok(match described.next().and(tokens.last()) {
        Some(token) => reply.header("x-next-token", token),
        None => reply,
    })
}
