//! TLS settings that accept two things which Go does and rustls does not: a client certificate of X.509 version 1,
//! and a server certificate that is its own authority.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use kube::Config;
use kube::client::ConfigExt;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};

use super::Credentials;

pub(super) fn settings(config: &Config, credentials: &Credentials) -> Result<ClientConfig> {
    let authorities = match &credentials.authorities {
        Some(pem) => Some(certificates(pem).context("certificate-authority")?),
        None => config.root_cert.clone().map(|all| all.into_iter().map(Into::into).collect()),
    };
    let verifies = config.cluster_url.scheme_str() == Some("https") && !config.accept_invalid_certs;

    // Given `None`, kube loads the system's authorities. The image has none, so it does that only if needed.
    let mut rest = config.clone();
    (rest.root_cert, rest.root_cert_file) = ((authorities.is_some() || !verifies).then(Vec::new), None);
    let user = &mut rest.auth_info;
    (user.client_certificate, user.client_certificate_data) = (None, None);
    (user.client_key, user.client_key_data) = (None, None);
    let mut settings = rest.rustls_client_config()?;

    if let Some(authorities) = authorities.filter(|_| verifies) {
        let verifier = Verifier::new(authorities, settings.crypto_provider().clone())
            .context("certificate-authority")?;
        settings.dangerous().set_certificate_verifier(Arc::new(verifier));
    }
    if let Some(pems) = &credentials.identity {
        let identity = identity(pems, settings.crypto_provider())?;
        settings.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(identity));
    }
    Ok(settings)
}

fn certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    let all = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>()?;
    ensure!(!all.is_empty(), "it holds no certificate in PEM");
    Ok(all)
}

/// The certificate is not parsed: the server checks it.
fn identity([certificate, key]: &[Vec<u8>; 2], provider: &CryptoProvider) -> Result<CertifiedKey> {
    let chain = certificates(certificate).context("client-certificate")?;
    let key = PrivateKeyDer::from_pem_slice(key).context("client-key: it holds no plain key in PEM")?;
    let key = provider.key_provider.load_private_key(key).context("client-key")?;
    let is_in_certificate = |public: &[u8]| chain[0].windows(public.len()).any(|part| part == public);
    ensure!(
        key.public_key().is_none_or(|public| is_in_certificate(&public)),
        "client-key: it is not the key of the client-certificate"
    );
    Ok(CertifiedKey::new(chain, key))
}

#[derive(Debug)]
struct Verifier {
    by_chain: Arc<WebPkiServerVerifier>,
    authorities: Vec<CertificateDer<'static>>,
}

impl Verifier {
    fn new(authorities: Vec<CertificateDer<'static>>, provider: Arc<CryptoProvider>) -> Result<Self> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(authorities.iter().cloned());
        Ok(Self {
            by_chain: WebPkiServerVerifier::builder_with_provider(roots.into(), provider).build()?,
            authorities,
        })
    }
}

/// webpki returns these two errors only after it has checked the certificate's dates.
fn lacks_only_an_issuer(error: &CertificateError) -> bool {
    match error {
        CertificateError::Other(other) => other.0.downcast_ref() == Some(&webpki::Error::CaUsedAsEndEntity),
        other => *other == CertificateError::UnknownIssuer,
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        match self.by_chain.verify_server_cert(own, intermediates, name, ocsp, now) {
            Err(Error::InvalidCertificate(error)) if lacks_only_an_issuer(&error) => {
                if !self.authorities.iter().any(|authority| authority == own) {
                    const IS_CA: &str =
                        "the server's certificate has CA:TRUE, and is not one of the authorities";
                    let is_ca = error != CertificateError::UnknownIssuer;
                    return Err(if is_ca { Error::General(IS_CA.into()) } else { error.into() });
                }
                verify_server_name(&own.try_into()?, name).map(|()| ServerCertVerified::assertion())
            }
            outcome => outcome,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        own: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.by_chain.verify_tls12_signature(message, own, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        own: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.by_chain.verify_tls13_signature(message, own, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.by_chain.supported_verify_schemes()
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;
    use std::time::Duration;

    use super::*;

    /// As `openssl req -x509` makes it, with CA:TRUE.
    fn self_signed() -> CertificateDer<'static> {
        let line =
            "req -x509 -newkey ed25519 -nodes -keyout - -days 2 -subj /CN=a -addext subjectAltName=DNS:a";
        let output = Command::new("openssl").args(line.split(' ')).output().expect("the test needs openssl");
        certificates(&output.stdout).unwrap().remove(0)
    }

    #[test]
    fn its_own_authority_is_still_checked_for_its_name_and_its_dates() {
        let (own, other) = (self_signed(), self_signed());
        let plain = Config::new("http://a".parse().unwrap());
        let provider = settings(&plain, &Credentials::read(&plain, &mut None).unwrap())
            .unwrap()
            .crypto_provider()
            .clone();
        let verifier = Verifier::new(vec![own.clone()], provider).unwrap();
        let passes = |shown, name: &'static str, hours: i64| {
            let seconds = UnixTime::now().as_secs().saturating_add_signed(hours * 3600);
            let now = UnixTime::since_unix_epoch(Duration::from_secs(seconds));
            verifier.verify_server_cert(shown, &[], &name.try_into().unwrap(), &[], now).is_ok()
        };
        assert!(passes(&own, "a", 1));
        assert_eq!([passes(&other, "a", 1), passes(&own, "b", 1)], [false; 2]);
        assert_eq!([passes(&own, "a", -1), passes(&own, "a", 49)], [false; 2]);
    }
}
