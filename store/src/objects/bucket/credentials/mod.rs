//! Finds a bucket's credentials where AWS's own tools do, and renews them.

use std::io::ErrorKind;
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant, SystemTime};

use futures_executor::block_on;
use reqsign_aws_core::{
    AssumeRoleWithWebIdentityCredentialProvider as WebIdentity, Credential,
    DefaultCredentialProvider, ECSCredentialProvider, IMDSv2CredentialProvider,
    ProcessCredentialProvider, Profile,
};
use reqsign_core::{Context, ProvideCredential};

use crate::error::Retry;
use crate::{Error, Result};

/// How long before their end credentials are renewed.
const MARGIN: Duration = Duration::from_secs(5 * 60);
/// Many transfers meet a refusal at once, and must not each ask the source.
const MIN_AGE: Duration = Duration::from_secs(1);
/// A source may go on giving the same credentials until just before their end.
const MIN_AGE_IN_MARGIN: Duration = Duration::from_secs(30);

pub(super) enum Credentials {
    /// Keys from variables, which cannot change.
    Fixed(rusty_s3::Credentials),
    Provided(Box<Provided>),
}

pub(super) struct Provided {
    context: Context,
    profile: Profile,
    latest: Mutex<Option<Latest>>,
}

struct Latest {
    credential: Option<Credential>,
    asked: Instant,
    is_refused: bool,
}

impl Credentials {
    /// It asks no source yet.
    pub(super) fn new(context: Context, profile: Profile) -> Self {
        let variable = |name| context.env_var(name);
        match variable("AWS_ACCESS_KEY_ID").zip(variable("AWS_SECRET_ACCESS_KEY")) {
            Some((key, secret)) => Self::Fixed(signer(key, secret, variable("AWS_SESSION_TOKEN"))),
            None => Self::Provided(Box::new(Provided { context, profile, latest: None.into() })),
        }
    }

    /// What signs the next request, if anything does.
    pub(super) fn current(&self) -> Result<Option<rusty_s3::Credentials>> {
        match self {
            Self::Fixed(keys) => Ok(Some(keys.clone())),
            Self::Provided(provided) => Ok(provided
                .current()?
                .map(|it| signer(it.access_key_id, it.secret_access_key, it.session_token))),
        }
    }

    pub(super) fn are_absent(&self) -> bool {
        match self {
            Self::Fixed(_) => false,
            Self::Provided(it) => it.lock().as_ref().is_none_or(|it| it.credential.is_none()),
        }
    }

    /// Notes that the server has called them expired or unknown. The source may have newer ones.
    pub(super) fn note_refusal(&self) -> Retry {
        let Self::Provided(provided) = self else { return Retry::Never };
        if let Some(latest) = &mut *provided.lock() {
            latest.is_refused = true;
        }
        Retry::Briefly
    }
}

impl Provided {
    fn lock(&self) -> MutexGuard<'_, Option<Latest>> {
        self.latest.lock().expect("no thread panics while it holds the lock")
    }

    fn current(&self) -> Result<Option<Credential>> {
        let mut latest = self.lock();
        if latest.as_ref().is_none_or(Latest::is_due) {
            match (self.ask(), &mut *latest) {
                (Ok(credential), latest) => {
                    *latest = Some(Latest { credential, asked: Instant::now(), is_refused: false });
                }
                (Err(_), Some(old)) if !old.is_refused && !old.ends_within(Duration::ZERO) => {
                    old.asked = Instant::now();
                }
                (Err(error), _) => return Err(error),
            }
        }
        Ok(latest.as_ref().and_then(|it| it.credential.clone()))
    }

    fn ask(&self) -> Result<Option<Credential>> {
        let found = block_on(self.ask_each_source()).map_err(source_error)?;
        match self.context.env_var("AWS_PROFILE") {
            Some(name) if found.is_none() => Err(Error::invalid_input(format!(
                "AWS_PROFILE is {name:?}, and no profile of that name has credentials"
            ))),
            _ => Ok(found),
        }
    }

    /// The library's own chain passes over a source that fails, and so could sign as someone else.
    async fn ask_each_source(&self) -> reqsign_core::Result<Option<Credential>> {
        let Self { context, profile, .. } = self;
        if let Some((role, file)) =
            profile.get("role_arn").zip(profile.get("web_identity_token_file"))
        {
            let provider = WebIdentity::with_config(role.into(), file.into());
            return provider.provide_credential(context).await;
        }
        let in_profile = DefaultCredentialProvider::builder().no_env().no_web_identity();
        let in_profile = in_profile.no_process().no_ecs().no_imds().build();
        let mut found = in_profile.provide_credential(context).await?;
        if found.is_none() {
            found = WebIdentity::new().provide_credential(context).await?;
        }
        if found.is_none() {
            found = ProcessCredentialProvider::new().provide_credential(context).await?;
        }
        if found.is_none() {
            found = ECSCredentialProvider::new().provide_credential(context).await?;
        }
        let disabled = context.env_var("AWS_EC2_METADATA_DISABLED");
        if found.is_none() && disabled.is_some_and(|it| it.eq_ignore_ascii_case("false")) {
            found = IMDSv2CredentialProvider::new().provide_credential(context).await?;
        }
        Ok(found)
    }
}

impl Latest {
    fn ends_within(&self, time: Duration) -> bool {
        let end = self.credential.as_ref().and_then(|it| it.expires_in);
        end.is_some_and(|end| end.as_system_time() <= SystemTime::now() + time)
    }

    fn is_due(&self) -> bool {
        let age = self.asked.elapsed();
        (age >= MIN_AGE && (self.is_refused || self.ends_within(Duration::ZERO)))
            || (age >= MIN_AGE_IN_MARGIN && self.ends_within(MARGIN))
    }
}

fn signer(key: String, secret: String, token: Option<String>) -> rusty_s3::Credentials {
    match token {
        Some(token) => rusty_s3::Credentials::new_with_token(key, secret, token),
        None => rusty_s3::Credentials::new(key, secret),
    }
}

/// The library's text can quote a server or a program, so it is escaped and cut.
pub(super) fn source_error(cause: reqsign_core::Error) -> Error {
    let detail = std::error::Error::source(&cause).map(|inner| format!(": {inner}"));
    let text = format!("{cause}{}", detail.unwrap_or_default());
    let text = String::from_iter(text.trim().chars().take(400));
    let retry = if cause.is_retryable() { Retry::Briefly } else { Retry::Never };
    // Not `PermissionDenied`, which would mean that the store has answered.
    Error::new(ErrorKind::Other, format!("cannot get AWS credentials: {text:?}"))
        .with_retry(retry)
        .with_cause(cause)
}

#[cfg(test)]
mod tests;
