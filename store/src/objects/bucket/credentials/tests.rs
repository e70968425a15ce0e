//! Each source of credentials, with files of the test's own and a mock on loopback.

use std::collections::HashMap;
use std::fs;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::Arc;

use super::*;
use crate::objects::bucket::surroundings;

const KEYS: &str = "aws_access_key_id = own\naws_secret_access_key = secret\n";
const ROLE: &str = "role_arn = arn:aws:iam::123456789012:role/job\n";
const FAR: &str = "2999-01-01T00:00:00Z";

struct Site {
    home: tempfile::TempDir,
    url: String,
    requests: Arc<Mutex<Vec<String>>>,
}

impl Site {
    fn new() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let site = Self { home: tempfile::tempdir().unwrap(), url, requests: Arc::default() };
        fs::create_dir(site.home.path().join(".aws")).unwrap();
        let requests = site.requests.clone();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let mut reader = BufReader::new(&stream);
                let lines = reader.by_ref().lines().map_while(io::Result::ok);
                let mut lines = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
                let len =
                    lines.iter().find_map(|it| it.strip_prefix("content-length: ")?.parse().ok());
                lines.push(io::read_to_string(reader.take(len.unwrap_or(0))).unwrap());
                let body = answer(&lines.join("\n"));
                requests.lock().unwrap().push(lines.join("\n"));
                let head = "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length";
                write!(stream, "{head}: {}\r\n\r\n{body}", body.len()).unwrap();
            }
        });
        site
    }

    fn write(&self, name: &str, text: &str) -> String {
        let path = self.home.path().join(name);
        fs::write(&path, text).unwrap();
        path.display().to_string()
    }

    fn credentials(&self, set: &[(&str, &str)]) -> Credentials {
        let own = [
            ("HOME", self.home.path().to_str().unwrap()),
            ("AWS_ENDPOINT_URL_STS", &self.url),
            ("AWS_EC2_METADATA_SERVICE_ENDPOINT", &self.url),
        ];
        let variables = own.iter().chain(set).map(|&(name, value)| (name.into(), value.into()));
        let agent_for = |url: &url::Url| {
            assert_eq!(url.host_str(), Some("127.0.0.1"));
            Ok(ureq::Agent::config_builder().proxy(None).build().new_agent())
        };
        let (context, profile) =
            surroundings::open(HashMap::from_iter(variables), agent_for).unwrap();
        Credentials::new(context, profile)
    }

    fn key(&self, set: &[(&str, &str)]) -> Option<String> {
        key(&self.credentials(set))
    }

    fn last_request(&self) -> String {
        self.requests.lock().unwrap().last().cloned().unwrap_or_default()
    }
}

fn answer(request: &str) -> String {
    let from_sts = |action: &str| {
        format!(
            "<{action}Response><{action}Result><Credentials><AccessKeyId>ASIA{action}0000</AccessKeyId>\
             <SecretAccessKey>s</SecretAccessKey><SessionToken>t</SessionToken>\
             <Expiration>{FAR}</Expiration></Credentials></{action}Result></{action}Response>"
        )
    };
    if request.contains("Action=AssumeRoleWithWebIdentity") {
        from_sts("AssumeRoleWithWebIdentity")
    } else if request.contains("Action=AssumeRole") {
        from_sts("AssumeRole")
    } else if request.starts_with("PUT") || request.contains("security-credentials/ ") {
        "word".into()
    } else {
        let keys = r#""AccessKeyId": "served", "SecretAccessKey": "s", "Token": "t""#;
        format!(r#"{{"Code": "Success", {keys}, "Expiration": "{FAR}"}}"#)
    }
}

fn key(credentials: &Credentials) -> Option<String> {
    credentials.current().unwrap().map(|it| it.key().into())
}

fn age(credentials: &Credentials, time: Duration) {
    let Credentials::Provided(provided) = credentials else { panic!("they are fixed") };
    provided.lock().as_mut().unwrap().asked -= time;
}

#[test]
fn variables_come_before_a_profile_which_may_be_saved_on_windows() {
    let site = Site::new();
    let text = format!("\u{feff}[default]\n{KEYS}[other]\n{}", KEYS.replace("own", "other"));
    site.write(".aws/credentials", &text.replace('\n', "\r\n"));
    assert_eq!(site.key(&[]).unwrap(), "own");
    assert_eq!(site.key(&[("AWS_PROFILE", "other")]).unwrap(), "other");
    let variables = [("AWS_ACCESS_KEY_ID", "set"), ("AWS_SECRET_ACCESS_KEY", "s")];
    assert_eq!(site.key(&variables).unwrap(), "set");
    let error = site.credentials(&[("AWS_PROFILE", "typo")]).current().unwrap_err();
    assert!(error.message.contains("\"typo\""), "{error}");
}

#[test]
fn a_role_is_assumed_with_another_profile_or_a_web_identity() {
    let site = Site::new();
    let token = site.write("token", "proof\n");
    let config = format!(
        "[default]\n{ROLE}source_profile = base\n[profile base]\n{KEYS}\
         [profile web]\n{ROLE}web_identity_token_file = {token}\n"
    );
    site.write(".aws/config", &config);
    assert_eq!(site.key(&[]).unwrap(), "ASIAAssumeRole0000");
    assert!(site.last_request().contains("Credential=own/"), "{}", site.last_request());

    let in_variables = [
        ("AWS_CONFIG_FILE", "/dev/null"),
        ("AWS_ROLE_ARN", "arn:aws:iam::123456789012:role/job"),
        ("AWS_WEB_IDENTITY_TOKEN_FILE", &token),
    ];
    for set in [&in_variables[..], &[("AWS_PROFILE", "web")]] {
        assert_eq!(site.key(set).unwrap(), "ASIAAssumeRoleWithWebIdentity0000");
        assert!(site.last_request().contains("WebIdentityToken=proof&"));
    }
}

#[test]
fn a_metadata_service_is_asked_only_if_a_variable_says_so() {
    let site = Site::new();
    assert_eq!((site.key(&[]), site.last_request()), (None, String::new()));
    assert_eq!(site.key(&[("AWS_EC2_METADATA_DISABLED", "false")]).unwrap(), "served");
    assert_eq!(site.key(&[("AWS_CONTAINER_CREDENTIALS_FULL_URI", &site.url)]).unwrap(), "served");
}

#[test]
fn credentials_are_renewed_before_their_end_and_after_a_refusal() {
    let site = Site::new();
    let issue = |key: &str, life: Duration| {
        let end = humantime::format_rfc3339_seconds(SystemTime::now() + life).to_string();
        let json = serde_json::json!({
            "Version": 1, "AccessKeyId": key, "SecretAccessKey": "s", "Expiration": end,
        });
        site.write("issued", &json.to_string())
    };
    let path = issue("first", MARGIN);
    site.write(".aws/config", &format!("[default]\ncredential_process = cat \"{path}\"\n"));
    let credentials = site.credentials(&[("AWS_EC2_METADATA_DISABLED", "false")]);
    let key_after = |time| {
        age(&credentials, time);
        key(&credentials).unwrap()
    };
    assert_eq!(key(&credentials).unwrap(), "first");

    // A source that fails does not end credentials that still work.
    fs::remove_file(&path).unwrap();
    assert_eq!(key_after(MIN_AGE_IN_MARGIN), "first");
    issue("second", MARGIN * 100);
    assert_eq!(key_after(MIN_AGE_IN_MARGIN), "second");
    issue("third", MARGIN * 100);
    assert_eq!(key_after(MIN_AGE_IN_MARGIN), "second");
    assert_eq!(credentials.note_refusal(), Retry::Briefly);
    assert_eq!(key_after(MIN_AGE), "third");

    // Nor does it lead on to the next source.
    fs::remove_file(&path).unwrap();
    credentials.note_refusal();
    age(&credentials, MIN_AGE);
    assert!(credentials.current().unwrap_err().message.contains("issued"));
    assert_eq!(site.last_request(), "");
}
