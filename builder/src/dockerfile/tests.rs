//! The examples of Docker's reference, and the ways in which editors save them.

use super::*;
use crate::Error;

const SAMPLE: &str = r#"# syntax=docker/dockerfile:1
ARG V=1
FROM --platform=$BUILDPLATFORM base:$V AS First
RUN --mount=type=cache,target="/a b" echo one \
  # a comment

    && echo 'two' # not a comment
ENV A="x y" B=z\ w \
    C=
ENV OLD the rest
COPY --link ["a b", "/c/"]
RUN cat <<ONE >/1 && cat <<- "TWO" >/2
  $one
ONE
	two
	TWO
CMD ["a", "b"]
ENTRYPOINT ['not', 'json']
"#;

fn parse(bytes: impl AsRef<[u8]>) -> Result<Dockerfile> {
    Dockerfile::parse(&Text::decode(bytes.as_ref()))
}

fn kinds(text: &str) -> Vec<Kind> {
    let mut file = parse(text).unwrap();
    file.stages.remove(0).instructions.into_iter().map(|instruction| instruction.kind).collect()
}

fn pairs<const N: usize>(pairs: [(&str, &str); N]) -> Vec<(String, String)> {
    pairs.map(|(name, value)| (name.into(), value.into())).into()
}

#[test]
fn each_instruction_has_its_line_and_its_words() {
    let file = parse(SAMPLE).unwrap();
    assert_eq!(file.globals[0].kind, Kind::Arg(vec![("V".into(), Some("1".into()))]));
    let Stage { line, image, platform, name, instructions } = &file.stages[0];
    assert_eq!((*line, &**image, name.as_deref()), (3, "base:$V", Some("first")));
    assert_eq!(platform.as_deref(), Some("$BUILDPLATFORM"));
    assert_eq!(Vec::from_iter(instructions.iter().map(|it| it.line)), [4, 8, 10, 11, 12, 17, 18]);

    let kinds = kinds(SAMPLE);
    let Kind::Run { flags, command, .. } = &kinds[0] else { panic!("{kinds:?}") };
    assert_eq!(flags.get("mount"), Some(r#"type=cache,target="/a b""#));
    assert_eq!(*command, Command::Shell("echo one     && echo 'two' # not a comment".into()));
    assert_eq!(kinds[1], Kind::Env(pairs([("A", r#""x y""#), ("B", r"z\ w"), ("C", "")])));
    assert_eq!(kinds[2], Kind::Env(pairs([("OLD", "the rest")])));
    assert!(matches!(&kinds[3], Kind::Copy { paths, .. } if *paths == ["a b", "/c/"]));
    let Kind::Run { heredocs, .. } = &kinds[4] else { panic!("{kinds:?}") };
    let found = Vec::from_iter(heredocs.iter().map(|it| (&*it.name, &*it.content, it.expands)));
    assert_eq!(found, [("ONE", "  $one\n", true), ("TWO", "two\n", false)]);
    assert_eq!(kinds[5], Kind::Cmd(Command::Exec(vec!["a".into(), "b".into()])));
    assert_eq!(kinds[6], Kind::Entrypoint(Command::Shell("['not', 'json']".into())));
}

#[test]
fn a_file_means_the_same_however_it_was_saved() {
    let utf16 = format!("\u{feff}{}", SAMPLE.replace('\n', "\r\n"));
    let keywords = ["ARG ", "FROM ", " AS ", "RUN ", "ENV ", "COPY ", "CMD ", "ENTRYPOINT "];
    let lower =
        keywords.iter().fold(SAMPLE.to_owned(), |text, it| text.replace(it, &it.to_lowercase()));
    let (before, after) = SAMPLE.split_once("a comment").unwrap();
    for saved in [
        utf16.clone().into_bytes(),
        utf16.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        utf16.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        SAMPLE.replace('\n', "\r").into(),
        SAMPLE.replace("\\\n", "\\ \t\n").trim_end().into(),
        lower.into(),
        [before.as_bytes(), b"Latin-1: \xe9", after.as_bytes()].concat(),
    ] {
        assert_eq!(parse(&saved).unwrap(), parse(SAMPLE).unwrap(), "{}", saved.escape_ascii());
    }
}

#[test]
fn only_what_docker_takes_for_a_continuation_or_a_heredoc_is_one() {
    for line in [r"a \\", "echo '<<A' \"<<B\" <<<c", "echo $(( 1 << 2 )) $((a <<b))", "cat<<A"] {
        let kinds = kinds(&format!("FROM a\nRUN {line}\nUSER u"));
        assert!(
            matches!(&kinds[..], [Kind::Run { command: Command::Shell(it), .. }, _] if it == line)
        );
    }
    assert_eq!(kinds("FROM a\nRUN sed -E 's/((a|b)c)//' f && cat <<A\nhello\nA\nUSER u").len(), 2);
    let kinds = kinds("#Escape = `\nFROM a\nWORKDIR c:\\\nUSER a`\nb\n# escape=\\");
    assert_eq!(kinds, [Kind::Workdir("c:\\".into()), Kind::User("ab".into())]);
}

#[test]
fn a_fault_is_reported_with_its_line() {
    for (text, expected, words) in [
        (&b"RUN a"[..], 1, "before the first FROM"),
        (b"# escape=x\nFROM a", 1, "escape character"),
        (b"#check=a\n# syntax=other/frontend\nFROM a", 2, "does not support"),
        (b"FROM a b", 1, "AS NAME"),
        (b"FROM a AS b\nFROM c AS B", 2, "also called"),
        (b"FROM a\n\nRUN a \\\n b\nRUM c", 5, "\"RUM\" is not an instruction"),
        (b"FROM a\nCOPY --form=a b c", 2, "no flag \"--form\""),
        (b"FROM a\nCOPY --from a b c", 2, "needs a value"),
        (b"FROM a\nCOPY a", 2, "destination"),
        (b"FROM a\nRUN <<EOF\na\n EOF", 2, "no line ends"),
        (b"FROM a\nENV A=b c", 2, "has no `=`"),
        (b"FROM a\nCMD [1]", 2, "only strings"),
        (b"FROM a\nSHELL sh -c", 2, "JSON array"),
        (b"FROM a\nONBUILD FROM b", 2, "cannot trigger"),
        (b"FROM a\nWORKDIR", 2, "needs an argument"),
        (b"FROM a\nRUN <<A\n\xe9\nA", 3, "not UTF-8"),
    ] {
        let error = parse(text).unwrap_err();
        assert!(matches!(error, Error::At { line, .. } if line == expected), "{error}");
        assert!(error.to_string().contains(words), "{error}");
    }
}

fn variable(name: &str) -> Option<String> {
    let known = [("str", "foobarbaz"), ("string", "foobarbaz"), ("empty", ""), ("path", "a/b/c")];
    known.iter().find(|(other, _)| *other == name).map(|(_, value)| value.to_string())
}

#[test]
fn variables_expand_as_docker_documents() {
    for (word, expanded) in [
        ("$str ${str}_x $str_x $ $1", "foobarbaz foobarbaz_x  $ "),
        (r#"\$str '$str' "$str \" \$ \x" a\ b"#, r#"$str $str foobarbaz " $ \x a b"#),
        ("${no:-a}${empty:-b}${empty-c}${no-d}${str:-e}", "abdfoobarbaz"),
        ("${no:+a}${empty:+b}${empty+c}${str:+${no:-'}'}}", "c}"),
        ("${str#f*b} ${str##f*b} ${string%b*} ${string%%b*}", "arbaz az foobar foo"),
        (
            r"${string/ba/fo} ${string//ba/fo} ${path//\//-} ${str#x}",
            "fooforbaz fooforfoz a-b-c foobarbaz",
        ),
    ] {
        assert_eq!(words::expand(word, '\\', &variable).unwrap(), expanded);
    }
    for word in
        ["${no?}", "${empty:?why}", "${", "${}", "${str:0:1}", "'a", "\"a", &"${a:-".repeat(99)]
    {
        assert!(words::expand(word, '\\', &variable).is_err(), "{word}");
    }
    let content = words::expand_heredoc("'$str' \"\\$str\" \\n a\\\nb\n", &variable);
    assert_eq!(content.unwrap(), "'foobarbaz' \"$str\" \\n ab\n");
}

#[test]
fn fuzz_dockerfile() {
    let more = "FROM a\nONBUILD COPY <<A /\n${a:-b}\nA\nFROM a AS b\nARG a=${PATH//[a-c]/x} b\n\
        FROM b\nCOPY --from=0 --chmod=u+x --exclude=**/a? a b\nEXPOSE 1-2/udp\nWORKDIR ../${a%*}";
    calve_fuzz::check(&[SAMPLE.into(), more.into()], 3000, |input| {
        let _ = crate::pattern::Exclusions::of_ignore_file(&Text::decode(input));
        if let Ok(file) = parse(input) {
            let _ =
                crate::plan::plan(
                    &file,
                    &Default::default(),
                    None,
                    &mut |_| Ok(Default::default()),
                );
        }
    });
}
