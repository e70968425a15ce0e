//! The modes of `--chmod`: octal, or symbolic as chmod(1) takes them.

const ALL: u32 = 0o7777;

/// The permissions that `mode` makes of `old`, or `None` if it is malformed.
pub(crate) fn apply(mode: &str, old: u32, is_directory: bool) -> Option<u32> {
    if mode.starts_with(|first: char| first.is_ascii_digit()) {
        return u32::from_str_radix(mode, 8).ok().filter(|&bits| bits <= ALL);
    }
    let mut permissions = old;
    for clause in mode.split(',') {
        let (classes, mut actions) = clause.split_at(clause.find(['+', '-', '='])?);
        let mut mask = if classes.is_empty() { ALL } else { 0 };
        for class in classes.chars() {
            mask |= [0o4700, 0o2070, 0o1007, ALL]["ugoa".find(class)?];
        }
        while let Some((operator, rest)) = actions.split_at_checked(1) {
            let letters;
            (letters, actions) = rest.split_at(rest.find(['+', '-', '=']).unwrap_or(rest.len()));
            let mut bits = 0;
            for letter in letters.chars() {
                bits |= mask & bits_of(letter, permissions, is_directory)?;
            }
            permissions = match operator {
                "+" => permissions | bits,
                "-" => permissions & !bits,
                _ => permissions & !mask | bits,
            };
        }
    }
    Some(permissions)
}

/// What a letter stands for, in every class.
fn bits_of(letter: char, permissions: u32, is_directory: bool) -> Option<u32> {
    Some(match letter {
        'r' => 0o444,
        'w' => 0o222,
        'x' => 0o111,
        'X' if is_directory || permissions & 0o111 != 0 => 0o111,
        'X' => 0,
        's' => 0o6000,
        't' => 0o1000,
        class => (permissions >> (3 * "ogu".find(class)?) & 7) * 0o111,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn modes_mean_what_they_do_to_chmod() {
        for (mode, file, directory) in [
            ("0750", 0o750, 0o750),
            ("+x", 0o751, 0o751),
            ("u=rwX,go=rX", 0o644, 0o755),
            ("g=u,o+t,u+s-w", 0o5460, 0o5460),
            ("a=", 0, 0),
        ] {
            let found = [false, true].map(|is_directory| apply(mode, 0o640, is_directory));
            assert_eq!(found, [Some(file), Some(directory)], "{mode}");
        }
        for mode in ["", "8", "17777", "rwx", "z+x", "u+é", "u+x,"] {
            assert_eq!(apply(mode, 0, false), None, "{mode}");
        }
    }
}
