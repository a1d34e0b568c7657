//! SLURM's short forms of lists.

use std::ops::Range;

/// The tasks of `node`, numbered node by node, from counts such as `2(x3),1`.
pub(super) fn tasks_of(counts: &str, mut node: usize) -> Option<Range<usize>> {
    let mut before: usize = 0;
    for run in counts.split(',') {
        let (tasks, nodes) = run.trim_end_matches(')').split_once("(x").unwrap_or((run, "1"));
        let (tasks, nodes): (usize, usize) = (tasks.parse().ok()?, nodes.parse().ok()?);
        before = before.checked_add(tasks.checked_mul(nodes.min(node))?)?;
        if node < nodes {
            return Some(before..before.checked_add(tasks)?);
        }
        node -= nodes;
    }
    None
}

/// The first name of a list such as `rack[1-2]-gpu[07,09-12],head`.
pub(super) fn first_host(mut list: &str) -> String {
    let mut name = String::new();
    loop {
        let (plain, rest) = list.split_at(list.find(['[', ',']).unwrap_or(list.len()));
        name += plain;
        let Some((numbers, rest)) = rest.strip_prefix('[').and_then(|rest| rest.split_once(']'))
        else {
            return name;
        };
        name.extend(numbers.chars().take_while(char::is_ascii_digit));
        list = rest;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_expand() {
        let tasks: Vec<_> = (0..5).map(|node| tasks_of("3,2(x2),1", node)).collect();
        assert_eq!(tasks, [Some(0..3), Some(3..5), Some(5..7), Some(7..8), None]);
        assert_eq!(tasks_of("two", 0), None);
    }

    #[test]
    fn the_first_host_keeps_its_zeros() {
        let lists = ["head", "a,b[1-2]", "gpu[007-012]", "rack[1-2]-gpu[07,09]-ib,head"];
        assert_eq!(lists.map(first_host), ["head", "a", "gpu007", "rack1-gpu07-ib"]);
    }
}
