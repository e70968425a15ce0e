//! The host's search list, which lets a guest use the same short names.

use resolv_conf::Config;

const MAX_DOMAINS: usize = 32;
const MAX_DOMAIN_BYTES: usize = 254;

/// The domains, with a space between them.
pub(super) fn search_list() -> String {
    search_list_in(&std::fs::read("/etc/resolv.conf").unwrap_or_default())
}

fn search_list_in(file: &[u8]) -> String {
    let (config, _) = Config::parse_with_errors(file);
    let domains = config.get_last_search_or_domain().map(String::as_str);
    let domains = domains.filter(|&domain| domain != "." && domain.len() <= MAX_DOMAIN_BYTES);
    Vec::from_iter(domains.take(MAX_DOMAINS)).join(" ")
}

#[cfg(test)]
mod tests {
    use super::search_list_in;

    #[test]
    fn the_last_list_counts() {
        let file =
            b"domain old\r\nsearch\ta.example  b # office\r\n\r\n#search c\r\nnameserver ::1\r\n";
        assert_eq!(search_list_in(file), "a.example b");
        assert_eq!(search_list_in(b"search a\ndomain b"), "b");
        assert_eq!([search_list_in(b""), search_list_in(b"search .\n")], ["", ""]);
    }
}
