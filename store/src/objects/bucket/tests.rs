//! A bucket's address, its errors and its timeouts.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::thread;

use super::*;

const MINUTE: Duration = Duration::from_secs(60);

fn bucket(name: &str, set: &[(&str, &str)], limit: Duration) -> Result<Bucket> {
    Bucket::new(name, set.iter().map(|&(name, value)| (name.into(), value.into())), MINUTE, limit)
}

#[test]
fn the_standard_variables_choose_the_address() {
    let address = |name, set: &[_]| {
        bucket(name, set, MINUTE).and_then(|it| it.url_to_get("")).unwrap_or_default()
    };
    let (region, general) = (("AWS_REGION", "r-1"), ("AWS_ENDPOINT_URL", "http://general:1"));
    assert_eq!(address("b", &[region]), "https://b.s3.r-1.amazonaws.com/");
    assert_eq!(address("b.c", &[region]), "https://s3.r-1.amazonaws.com/b.c/");
    assert_eq!(address("b", &[("AWS_REGION", "cn-1")]), "https://b.s3.cn-1.amazonaws.com.cn/");
    assert_eq!(address("b", &[general]), "http://general:1/b/");
    assert_eq!(address("b", &[general, ("AWS_ENDPOINT_URL_S3", "https://own")]), "https://own/b/");
    for wrong in [
        ("AWS_ENDPOINT_URL", "localhost:1"),
        ("AWS_REGION", "elsewhere/"),
        ("AWS_CA_BUNDLE", "/dev/null"),
    ] {
        assert!(bucket("b", &[wrong], MINUTE).err().unwrap().message.starts_with(wrong.0));
    }
}

#[test]
fn a_profile_chooses_the_address_unless_a_variable_does() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "[default]\nregion = r-2\n[profile own]\nendpoint_url = http://own:1\n")
        .unwrap();
    let address = |other| {
        let set = [("AWS_CONFIG_FILE", file.path().to_str().unwrap()), other];
        bucket("b", &set, MINUTE).unwrap().bucket.base_url().to_string()
    };
    assert_eq!(address(("AWS_REGION", "")), "https://b.s3.r-2.amazonaws.com/");
    assert_eq!(address(("AWS_REGION", "r-1\r")), "https://b.s3.r-1.amazonaws.com/");
    assert_eq!(address(("AWS_PROFILE", "own")), "http://own:1/b/");
}

#[test]
fn each_error_of_s3_is_tried_again_or_has_its_remedy() {
    let keys = [("AWS_ACCESS_KEY_ID", "a"), ("AWS_SECRET_ACCESS_KEY", "b")];
    let bucket = bucket("b", &keys, MINUTE).unwrap();
    let (here, there) = ("us-east-1", "eu-west-1");
    for (status, code, region, retry, words) in [
        (301, "PermanentRedirect", there, Retry::Never, "AWS_REGION to eu-west-1"),
        (307, "TemporaryRedirect", there, Retry::Never, "AWS_REGION to eu-west-1"),
        (307, "TemporaryRedirect", here, Retry::UntilTimeout, "307"),
        (400, "IllegalLocationConstraintException", "", Retry::Never, "AWS_REGION to the"),
        (400, "ExpiredToken", here, Retry::Never, "new credentials"),
        (400, "", here, Retry::Never, "check the credentials"),
        (400, "BadDigest", here, Retry::UntilTimeout, "BadDigest"),
        (400, "IncompleteBody", here, Retry::UntilTimeout, "IncompleteBody"),
        (403, "InvalidObjectState", here, Retry::Never, "archived"),
        (403, "AccessDenied", here, Retry::Never, "s3:ListBucket"),
        (404, "NoSuchBucket", here, Retry::Briefly, "create the bucket"),
        (501, "NotImplemented", here, Retry::Never, "NotImplemented"),
        (503, "SlowDown", there, Retry::UntilTimeout, "SlowDown"),
    ] {
        let reply = Response::builder().status(status).header("x-amz-bucket-region", region);
        let reply = reply.body(Body::builder().data(format!("<Error><Code>{code}</Code></Error>")));
        let error = bucket.check_response("x", Ok(reply.unwrap())).unwrap_err();
        assert!(error.retry == retry && error.message.contains(words), "{code}: {error:?}");
    }
}

#[test]
fn a_reply_that_trickles_is_hung_up_on() {
    for start in ["HTTP/1.1 200 OK\r\nA: ", "HTTP/1.1 200 OK\r\nContent-Length: 99999\r\n\r\n"] {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        thread::spawn(move || {
            let (mut client, _) = listener.accept().unwrap();
            BufReader::new(&client).lines().map_while(|it| it.ok()).find(String::is_empty);
            let mut next = start;
            while client.write_all(std::mem::replace(&mut next, "x").as_bytes()).is_ok() {
                thread::sleep(Duration::from_millis(10));
            }
        });
        let bucket = bucket("b", &[("AWS_ENDPOINT_URL", &endpoint)], Duration::from_millis(200));
        let error = bucket.unwrap().get("x", 1 << 20).unwrap_err();
        assert!(error.retry == Retry::UntilTimeout && error.message.contains("timeout"), "{error}");
    }
}
