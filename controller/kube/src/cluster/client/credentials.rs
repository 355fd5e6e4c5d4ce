//! The certificates and the token, read afresh from their files or from a plugin.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use kube::Config;
use secrecy::ExposeSecret;

use super::plugin::{self, Issued};

#[derive(PartialEq)]
pub(super) struct Credentials {
    /// In PEM, if they are in a file.
    pub authorities: Option<Vec<u8>>,
    /// The client's certificates and its key, in PEM.
    pub identity: Option<[Vec<u8>; 2]>,
    pub token: Option<String>,
}

impl Credentials {
    /// `issued` keeps a plugin's last answer. The plugin is asked if there is none, or it has expired.
    pub(super) fn read(config: &Config, issued: &mut Option<Issued>) -> Result<Self> {
        let user = &config.auth_info;
        let certificate = pem(user.client_certificate_data.as_deref(), user.client_certificate.as_deref());
        let key = pem(user.client_key_data.as_ref().map(|it| it.expose_secret()), user.client_key.as_deref());
        let mut identity = match (certificate.context("client-certificate")?, key.context("client-key")?) {
            (Some(certificate), Some(key)) => Some([certificate, key]),
            (Some(_), None) => bail!("client-key: there is none for the client-certificate"),
            (None, _) => None,
        };
        let inline = user.token.as_ref().map(|token| token.expose_secret().to_owned());
        // A token file is rotated, so it wins over an inline token.
        let mut token = match user.token_file.as_deref().map(token_in) {
            Some(Err(error)) if inline.is_none() => return Err(error.context("tokenFile")),
            from_file => from_file.and_then(Result::ok).or(inline),
        };
        let has_own = identity.is_some() || token.is_some() || user.username.is_some();
        if let Some(plugin) = user.exec.as_ref().filter(|_| !has_own) {
            let last = issued.take().filter(|it| !it.has_expired());
            let answer = issued.insert(last.map_or_else(|| plugin::run(plugin), Ok).context("exec")?);
            let pems = [&answer.client_certificate_data, &answer.client_key_data]
                .map(|pem| pem.clone().into_bytes());
            identity = Some(pems).filter(|[certificate, _]| !certificate.is_empty());
            token = Some(answer.token.trim().to_owned()).filter(|token| !token.is_empty());
        }
        // kube panics on such a token.
        ensure!(!token.iter().any(|it| it.contains(char::is_control)), "token: it has a control character");
        let authorities = config.root_cert_file.as_deref().map(read).transpose();
        Ok(Self { authorities: authorities.context("certificate-authority")?, identity, token })
    }
}

fn read(file: &Path) -> Result<Vec<u8>> {
    fs::read(file).with_context(|| format!("cannot read {}", file.display()))
}

fn pem(data: Option<&str>, file: Option<&str>) -> Result<Option<Vec<u8>>> {
    let decode = |data: &str| BASE64_STANDARD.decode(String::from_iter(data.split_whitespace()));
    let decoded = data.map(|data| decode(data).context("its data is not in base64"));
    decoded.or_else(|| file.map(|file| read(file.as_ref()))).transpose()
}

fn token_in(file: &str) -> Result<String> {
    let token = String::from_utf8_lossy(&read(file.as_ref())?).trim().to_owned();
    ensure!(!token.is_empty(), "{file} is empty");
    Ok(token)
}
