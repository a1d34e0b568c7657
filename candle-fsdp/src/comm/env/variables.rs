//! Reading environment variables, from this process or, in tests, from a list.

use std::str::FromStr;

use crate::error::{Error, Result};

pub(super) struct Variables<'a> {
    pub value_of: &'a dyn Fn(&str) -> Option<String>,
    pub at_a_terminal: bool,
}

impl Variables<'_> {
    pub const OF_THIS_PROCESS: Variables<'static> =
        Variables { value_of: &|name| std::env::var(name).ok(), at_a_terminal: false };

    pub fn size_from(&self, name: &str) -> Result<Option<usize>> {
        match self.number::<u32>(name)? {
            Some(0) => Err(Error::Launch(format!("{name} is 0, but a job needs a rank"))),
            size => Ok(size.map(|size| size as usize)),
        }
    }

    pub fn rank_from(&self, name: &str, size_name: &str, size: usize) -> Result<usize> {
        match self.number(name)? {
            Some(rank) if rank < size => Ok(rank),
            Some(rank) => {
                Err(Error::Launch(format!("{name} is {rank}, but {size_name} is only {size}")))
            }
            None => Err(Error::Launch(format!("{size_name} is {size}, but {name} is not set"))),
        }
    }

    pub fn required<T: FromStr>(&self, name: &str) -> Result<T> {
        self.number(name)?.ok_or_else(|| {
            Error::Launch(format!("this is a task of mpirun or srun, but {name} is not set"))
        })
    }

    pub fn number<T: FromStr>(&self, name: &str) -> Result<Option<T>> {
        let parse = |text: String| {
            text.trim().parse().map_err(|_| {
                Error::Invalid(format!("{name} is {text:?}, which is not a valid number"))
            })
        };
        self.text(name).map(parse).transpose()
    }

    pub fn joined(&self, names: &[&str]) -> String {
        names.iter().map(|name| format!("/{}", self.text(name).unwrap_or_default())).collect()
    }

    pub fn text(&self, name: &str) -> Option<String> {
        (self.value_of)(name).filter(|text| !text.is_empty())
    }
}
