//! What turns a prompt and a first frame into the tokens that a Wan attends to.

mod cleaning;
mod clip;
mod stored;
mod umt5;

pub use self::cleaning::clean_prompt;
pub use self::clip::Clip;
pub use self::umt5::Umt5;
