//! Whether a server is behind a proxy, by Go's rules, and a connection to it either way.

use std::net::IpAddr;

use anyhow::{Context, Result};
use hyper::Uri;
use hyper_rustls::{HttpsConnectorBuilder, MaybeHttpsStream};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use hyper_util::rt::TokioIo;
use ipnet::IpNet;
use kube::Config;
use rustls::ClientConfig;
use tokio::net::TcpStream;
use tower::{BoxError, ServiceExt};

#[derive(Clone)]
pub(super) struct Proxy(Intercept);

impl Proxy {
    pub(super) fn of(config: &Config) -> Result<Option<Self>> {
        let server = &config.cluster_url;
        let own = config.proxy_url.as_ref().map(|url| ("proxy-url", url.to_string()));
        let variable = |name: &str| std::env::var(name).ok();
        let Some((source, url)) = own.or_else(|| from_environment(server, variable)) else { return Ok(None) };
        // The host follows the last `@`, and hyper takes the first.
        let url = url.replacen('@', "%40", url.matches('@').count().saturating_sub(1));
        let proxy = Matcher::builder().all(url).build().intercept(server);
        // The URL may hold a password, so it is not shown.
        let proxy = proxy
            .filter(|it| matches!(it.uri().scheme_str(), Some("http" | "https" | "socks5" | "socks5h")))
            .with_context(|| format!("{source}: expected an http, https or socks5 URL"))?;
        Ok(Some(Self(proxy)))
    }
}

/// The variable that names the server's proxy, and its value.
fn from_environment(
    server: &Uri,
    variable: impl Fn(&str) -> Option<String>,
) -> Option<(&'static str, String)> {
    let first_set = |names: [&'static str; 2]| {
        names.into_iter().find_map(|name| Some((name, variable(name).filter(|value| !value.is_empty())?)))
    };
    let is_secure = server.scheme_str() == Some("https");
    let proxy =
        first_set(if is_secure { ["HTTPS_PROXY", "https_proxy"] } else { ["HTTP_PROXY", "http_proxy"] })?;
    let (host, port) = (server.host()?.trim_matches(['[', ']']).to_lowercase(), port_of(server));
    let exceptions = first_set(["NO_PROXY", "no_proxy"]).unwrap_or_default().1.to_lowercase();
    let is_direct = host == "localhost"
        || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
        || exceptions.split(',').any(|entry| covers(entry.trim(), &host, port));
    (!is_direct).then_some(proxy)
}

/// Whether an entry of `NO_PROXY` is about this server.
fn covers(entry: &str, host: &str, port: u16) -> bool {
    let name = match entry.rsplit_once(':') {
        Some((name, own)) if !name.contains(':') || name.ends_with(']') => match own == port.to_string() {
            true => name.trim_matches(['[', ']']),
            false => return false,
        },
        _ => entry,
    };
    if entry == "*" {
        true
    } else if let Ok(address) = host.parse::<IpAddr>() {
        name.parse() == Ok(address) || name.parse().is_ok_and(|range: IpNet| range.contains(&address))
    } else {
        // With a leading dot, it is about subdomains alone.
        let below = name.strip_prefix("*.").or(name.strip_prefix('.')).unwrap_or(name);
        !name.is_empty() && (host == name || host.ends_with(&format!(".{below}")))
    }
}

fn port_of(url: &Uri) -> u16 {
    url.port_u16().unwrap_or(match url.scheme_str() {
        Some("http") => 80,
        Some("https") => 443,
        _ => 1080,
    })
}

fn with_port(url: &Uri) -> Result<Uri, BoxError> {
    let (scheme, host) = (url.scheme_str().unwrap_or_default(), url.host().unwrap_or_default());
    Ok(format!("{scheme}://{host}:{}", port_of(url)).parse()?)
}

/// A proxy that speaks TLS must have one of the server's authorities, as in Go.
pub(super) async fn dial(
    proxy: Option<Proxy>,
    tls: ClientConfig,
    server: Uri,
) -> Result<MaybeHttpsStream<TokioIo<TcpStream>>, BoxError> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    let Some(Proxy(proxy)) = proxy else { return Ok(tcp.oneshot(server).await?.into()) };
    let (url, server) = (with_port(proxy.uri())?, with_port(&server)?);
    let through = async {
        if matches!(url.scheme_str(), Some("socks5" | "socks5h")) {
            let mut socks = SocksV5::new(url.clone(), tcp);
            if let Some((user, password)) = proxy.raw_auth() {
                socks = socks.with_auth(user.into(), password.into());
            }
            return anyhow::Ok(socks.oneshot(server).await?.into());
        }
        let to_proxy = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http().enable_http1();
        let mut tunnel = Tunnel::new(url.clone(), to_proxy.wrap_connector(tcp));
        if let Some(header) = proxy.basic_auth() {
            tunnel = tunnel.with_auth(header.clone());
        }
        Ok(tunnel.oneshot(server).await?)
    };
    // Only the innermost cause is reported, so the proxy is named there.
    through.await.map_err(|error| format!("through the proxy {url}: {}", error.root_cause()).into())
}

#[test]
fn no_proxy_is_read_as_go_reads_it() {
    let is_proxied = |server: &str, exceptions: &str| {
        let set = [("HTTPS_PROXY", ""), ("https_proxy", "proxy:3128"), ("no_proxy", exceptions)];
        let variable = |name: &str| Some(set.iter().find(|it| it.0 == name)?.1.into());
        from_environment(&server.parse().unwrap(), variable).is_some()
    };
    for (server, direct, proxied) in [
        (
            "https://10.0.0.1:6443",
            "*|a, 10.0.0.1,|10.0.0.0/8|10.0.0.1:6443",
            "|,|10.0.0.1:443|.1|10.1.0.0/16",
        ),
        ("https://[fd00::1]", "fd00::1|FD00::/8|[fd00:0::1]:443", "fd00::2|[fd00::1]:80"),
        ("https://API.a.test", "a.test|.a.test|*.a.test|api.a.test:443", ".api.a.test|pi.a.test|a.test:80"),
    ] {
        direct.split('|').for_each(|list| assert!(!is_proxied(server, list), "{server} with {list}"));
        proxied.split('|').for_each(|list| assert!(is_proxied(server, list), "{server} with {list}"));
    }
    for server in ["https://localhost:7445", "https://127.0.0.2", "https://[::1]", "http://10.0.0.1"] {
        assert!(!is_proxied(server, ""), "{server}");
    }
}

#[test]
fn a_password_may_hold_an_at_sign() {
    let mut config = Config::new("https://a".parse().unwrap());
    config.proxy_url = "socks5://user:p@ss@proxy".parse().ok();
    let Proxy(proxy) = Proxy::of(&config).unwrap().unwrap();
    assert_eq!((proxy.raw_auth(), proxy.uri().host()), (Some(("user", "p@ss")), Some("proxy")));
}
