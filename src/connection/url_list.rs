//! Lists of brokers, as people write them.

use crate::{Error, error::ensure};

const QUOTES: [char; 2] = ['"', '\''];
/// Between the hosts of one URL.
const MARKS: [char; 2] = [',', ';'];

fn is_separator(character: char) -> bool {
    MARKS.contains(&character) || character.is_whitespace()
}

/// One URL for each broker in a text. What is no list is left for the parser to explain.
pub(super) fn single_urls(text: &str) -> Result<Vec<String>, Error> {
    let mut urls = Vec::new();
    for url in split_urls(text) {
        urls.extend(bare_hosts(&url).map_or_else(|| each_host(&url), Ok)?);
    }
    Ok(urls)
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
        is_host(host).then(|| format!("{scheme}://{host}"))
    };
    let hosts = text.split(is_separator).filter(|host| !host.is_empty());
    hosts.map(url).collect::<Option<Vec<_>>>().filter(|urls| !urls.is_empty())
}

/// `amqp://user:password@one:5672,two:5672/vhost`, whose hosts share the rest.
///
/// The errors quote nothing, since what is no host may be a password.
fn each_host(url: &str) -> Result<Vec<String>, Error> {
    let Some((_, rest)) = url.split_once("://") else { return Ok(vec![url.to_owned()]) };
    let (login, rest) = rest.rsplit_once('@').unwrap_or(("", rest));
    let (hosts, tail) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    let head = &url[..url.len() - rest.len()];
    ensure!(
        !hides_a_host(login),
        InvalidUrl,
        "the broker's URL is not valid: its login seems to hold a list of hosts; give each broker \
         a whole URL, or percent-encode the password"
    );
    let hosts: Vec<_> = hosts.split(MARKS).map(str::trim).filter(|host| !host.is_empty()).collect();
    ensure!(
        hosts.len() < 2 || hosts.iter().all(|host| is_host(host)),
        InvalidUrl,
        "the broker's URL is not valid: each part of its list of hosts must be host or host:port; \
         a login goes in front, as in amqp://user:password@host"
    );
    let urls: Vec<_> = hosts.iter().map(|host| [head, host, tail].concat()).collect();
    Ok(if urls.is_empty() { vec![url.to_owned()] } else { urls })
}

/// As in `u:p@one:5672,u:q`, which would pass for a user and a long password.
fn hides_a_host(login: &str) -> bool {
    login.split('@').enumerate().any(|(index, part)| {
        part.split_once(is_separator).is_some_and(|(first, rest)| {
            is_host(first) && (first.contains(':') || index > 0 && rest.contains(':'))
        })
    })
}

/// Whether it has the form `host` or `host:port`.
fn is_host(text: &str) -> bool {
    let with_port = text.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok());
    let host = with_port.map_or(text, |(host, _)| host);
    match host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        Some(address) => address.parse::<std::net::Ipv6Addr>().is_ok(),
        None => !host.is_empty() && host.chars().all(|c| c.is_alphanumeric() || ".-_".contains(c)),
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, sample::select};

    use super::*;

    const HOST: &str = r"(mq-[a-c]\.example|10\.0\.0\.[1-9]|\[::1\])";
    const LOGIN: &str = "(|u:[a-z,; :]{1,8}@|u:[a-z,; @]{1,8}@|u@example:p,q@)";
    const TAIL: &str = r"(|/|/app|/a,b;c|/%2f\?heartbeat=5)";

    fn url() -> impl Strategy<Value = String> {
        ("(amqp|amqps|AMQP)://", LOGIN, HOST, "(|:5673)", TAIL)
            .prop_map(|(scheme, login, host, port, tail)| scheme + &login + &host + &port + &tail)
    }

    #[test]
    fn what_is_no_list_is_left_as_it_is() {
        for text in ["", "amqp://", "amqp:///app", "secret", "u:p@host:5672", "http://host:1", "'"]
        {
            assert_eq!(single_urls(text).unwrap(), [text]);
        }
    }

    #[test]
    fn a_list_with_a_part_that_is_no_host_is_refused_and_not_quoted() {
        for text in [
            "amqp://127.0.0.1:5672;username=app;password=hunter2",
            "amqp://127.0.0.1:5672;username=app;password=x@hunter2",
            "amqp://127.0.0.1:5672,app:hunter2",
            "amqp://u:p@a:5672,u:hunter2@b:5672",
            "amqp://u:p@a:5672 u:hunter2@b:5672",
            "amqp://u:p@a,u:hunter2@b",
        ] {
            let error = single_urls(text).expect_err(text);
            assert_eq!(error.kind(), crate::ErrorKind::InvalidUrl);
            assert!(!error.to_string().contains("hunter2"), "{error}");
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
            prop_assert_eq!(single_urls(&format!("{open}{}{close}", quoted.join(&separator))).unwrap(), urls);
        }

        #[test]
        fn the_hosts_of_one_url_share_the_rest(
            (login, tail) in (LOGIN, TAIL),
            hosts in vec((HOST, "(|:5673)").prop_map(|(host, port)| host + &port), 1..4),
            separator in " ?[,;] ?",
        ) {
            let url = |hosts: &String| format!("amqps://{login}{hosts}{tail}");
            let each: Vec<_> = hosts.iter().map(url).collect();
            prop_assert_eq!(single_urls(&url(&hosts.join(&separator))).unwrap(), each);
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
            prop_assert_eq!(single_urls(&written.join(&separator)).unwrap(), each);
        }

        #[test]
        fn any_text_gives_something_to_parse(text in "(amqps?://|[\\[\\]\"',;@:/ é\u{2003}1a]){0,12}") {
            prop_assert!(!single_urls(&text).is_ok_and(|urls| urls.is_empty()));
        }
    }
}
