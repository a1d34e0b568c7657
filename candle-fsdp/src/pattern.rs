//! Patterns for names: `*` is any run of characters, and a pattern covers the whole name.

#[derive(Clone, Debug, Default)]
pub(crate) struct Patterns(Vec<String>);

impl Patterns {
    /// The patterns of a table that is looked up by pattern.
    pub fn keys<T>(table: &[(String, T)]) -> Self {
        Self(table.iter().map(|(pattern, _)| pattern.clone()).collect())
    }

    pub fn push(&mut self, pattern: impl Into<String>) {
        self.0.push(pattern.into());
    }

    pub fn matches(&self, name: &str) -> bool {
        self.0.iter().any(|pattern| covers(pattern, name))
    }

    pub fn iter(&self) -> impl Iterator<Item = &String> {
        self.0.iter()
    }

    /// A pattern that matches none of `names`.
    pub fn idle(&self, names: &[&str]) -> Option<&String> {
        self.0.iter().find(|pattern| !names.iter().any(|name| covers(pattern, name)))
    }
}

/// A pattern that is the first of `patterns` to match for none of `names`.
pub(crate) fn never_first<'a>(patterns: &[&'a str], names: &[&str]) -> Option<&'a str> {
    let first = |name: &&str| patterns.iter().find(|pattern| covers(pattern, name));
    let winners: std::collections::BTreeSet<_> = names.iter().filter_map(first).collect();
    patterns.iter().find(|pattern| !winners.contains(pattern)).copied()
}

/// Whether `pattern` covers `name` or its last dotted parts, which is how PEFT names a module.
pub(crate) fn covers_end(pattern: &str, name: &str) -> bool {
    covers(pattern, name) || covers(&format!("*.{pattern}"), name)
}

/// Whether the tensor `name` lies in a module that `pattern` names, in the manner of [`covers_end`].
pub(crate) fn lies_in(pattern: &str, name: &str) -> bool {
    covers_end(&format!("{pattern}.*"), name)
}

pub(crate) fn covers(pattern: &str, name: &str) -> bool {
    let mut parts = pattern.split('*');
    let Some(rest) = parts.next().and_then(|first| name.strip_prefix(first)) else { return false };
    let Some(last) = parts.next_back() else { return rest.is_empty() };
    let rest = parts.try_fold(rest, |rest, part| rest.split_once(part).map(|(_, after)| after));
    rest.is_some_and(|rest| rest.ends_with(last))
}

#[cfg(test)]
mod tests {
    use super::covers;

    #[test]
    fn a_pattern_covers_the_whole_name() {
        for (pattern, name) in
            [("*", ""), ("a.b", "a.b"), ("a.*", "a.0.w"), ("*.w*t", "a.weight"), ("a*a*a", "aaa")]
        {
            assert!(covers(pattern, name), "{pattern} should match {name}");
        }
        for (pattern, name) in
            [("a", "a.b"), ("b", "a.b"), ("a*a", "a"), ("*.bias", "a.bias.x"), ("a.?", "a.b")]
        {
            assert!(!covers(pattern, name), "{pattern} should not match {name}");
        }
    }
}
