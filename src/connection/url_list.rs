//! Lists of brokers, as people write them.

const QUOTES: [char; 2] = ['"', '\''];
/// Between the hosts of one URL.
const MARKS: [char; 2] = [',', ';'];

fn is_separator(character: char) -> bool {
    MARKS.contains(&character) || character.is_whitespace()
}

/// One URL for each broker in a text. What cannot be understood is left for the parser to explain.
pub(super) fn single_urls(text: &str) -> Vec<String> {
    let expand = |url: String| bare_hosts(&url).or_else(|| each_host(&url)).unwrap_or(vec![url]);
    split_urls(text).into_iter().flat_map(expand).collect()
}

/// Splits only where a scheme follows, since a password can have separators too.
pub(super) fn split_urls(text: &str) -> Vec<String> {
    let text = unwrap(text);
    let list = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
    let text = list.filter(|list| starts_a_url(list.trim_start())).unwrap_or(text);
    let (mut urls, mut start) = (Vec::new(), 0);
    for (index, separator) in text.match_indices(is_separator) {
        if starts_a_url(&text[index + separator.len()..]) {
            urls.push(unwrap(&text[start..index]));
            start = index;
        }
    }
    urls.retain(|url| !url.is_empty());
    urls.into_iter().chain([unwrap(&text[start..])]).map(str::to_owned).collect()
}

fn starts_a_url(text: &str) -> bool {
    let text = text.strip_prefix(QUOTES).unwrap_or(text);
    ["amqp://", "amqps://"].iter().any(|scheme| {
        text.get(..scheme.len()).is_some_and(|start| start.eq_ignore_ascii_case(scheme))
    })
}

/// Takes off stray separators, and the quotes that an environment file leaves on.
fn unwrap(text: &str) -> &str {
    let text = text.trim_matches(is_separator);
    let inside = |quote| {
        text.strip_prefix(quote)?.strip_suffix(quote).filter(|inner: &&str| !inner.contains(quote))
    };
    QUOTES.into_iter().find_map(inside).map_or(text, |inner| inner.trim_matches(is_separator))
}

/// `one:5672,two:5672`, as in Spring's `addresses`. The port says whether TLS is meant.
fn bare_hosts(text: &str) -> Option<Vec<String>> {
    let url = |host: &str| {
        let port: u16 = host.rsplit_once(':')?.1.parse().ok()?;
        let scheme = if port == 5671 { "amqps" } else { "amqp" };
        (!host.contains(['@', '/', '?', '#'])).then(|| format!("{scheme}://{host}"))
    };
    let hosts = text.split(is_separator).filter(|host| !host.is_empty());
    hosts.map(url).collect::<Option<Vec<_>>>().filter(|urls| !urls.is_empty())
}

/// `amqp://user:password@one:5672,two:5672/vhost`, whose hosts share the rest.
fn each_host(url: &str) -> Option<Vec<String>> {
    let authority = url.find("://")? + "://".len();
    let start = url.rfind('@').map_or(authority, |at| authority.max(at + 1));
    let end = url[start..].find(['/', '?', '#']).map_or(url.len(), |length| start + length);
    let hosts = url[start..end].split(MARKS).map(str::trim).filter(|host| !host.is_empty());
    let urls: Vec<_> = hosts.map(|host| [&url[..start], host, &url[end..]].concat()).collect();
    (!urls.is_empty()).then_some(urls)
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, sample::select};

    use super::*;

    const HOST: &str = r"(mq-[a-c]\.example|10\.0\.0\.[1-9]|\[::1\])";
    const LOGIN: &str = "(|u:[a-z,; :@]{1,8}@)";
    const TAIL: &str = r"(|/|/app|/a,b;c|/%2f\?heartbeat=5)";

    fn url() -> impl Strategy<Value = String> {
        ("(amqp|amqps|AMQP)://", LOGIN, HOST, "(|:5673)", TAIL)
            .prop_map(|(scheme, login, host, port, tail)| scheme + &login + &host + &port + &tail)
    }

    #[test]
    fn what_is_no_list_is_left_as_it_is() {
        for text in ["", "amqp://", "amqp:///app", "secret", "u:p@host:5672", "http://host:1", "'"]
        {
            assert_eq!(single_urls(text), [text]);
        }
    }

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn a_list_gives_its_urls_however_it_is_written(
            urls in vec(url(), 1..4),
            separator in "[,; \t\r\n]{1,3}",
            (each, open, close) in select(&[
                ("", "", ""), ("", " ", ";\n"), ("", "\"", "\""), ("'", "", ","),
                ("\"", "[", "]"), ("", "[ ", " ]"), ("\"", "'[", "]'"),
            ][..]),
        ) {
            let quoted: Vec<_> = urls.iter().map(|url| format!("{each}{url}{each}")).collect();
            prop_assert_eq!(single_urls(&format!("{open}{}{close}", quoted.join(&separator))), urls);
        }

        #[test]
        fn the_hosts_of_one_url_share_the_rest(
            (login, tail) in (LOGIN, TAIL),
            hosts in vec((HOST, "(|:5673)").prop_map(|(host, port)| host + &port), 1..4),
            separator in " ?[,;] ?",
        ) {
            let url = |hosts: &String| format!("amqps://{login}{hosts}{tail}");
            let each: Vec<_> = hosts.iter().map(url).collect();
            prop_assert_eq!(single_urls(&url(&hosts.join(&separator))), each);
        }

        #[test]
        fn hosts_with_ports_need_no_scheme(
            hosts in vec((HOST, 5670..5674), 1..4),
            separator in "[,; ]{1,2}",
        ) {
            let written: Vec<_> = hosts.iter().map(|(host, port)| format!("{host}:{port}")).collect();
            let url = |(host, port): &(String, i32)| {
                format!("amqp{}://{host}:{port}", if *port == 5671 { "s" } else { "" })
            };
            let each: Vec<_> = hosts.iter().map(url).collect();
            prop_assert_eq!(single_urls(&written.join(&separator)), each);
        }

        #[test]
        fn any_text_gives_something_to_parse(text in "(amqps?://|[\\[\\]\"',;@:/ é\u{2003}1a]){0,12}") {
            prop_assert!(!single_urls(&text).is_empty());
        }
    }
}
