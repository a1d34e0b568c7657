//! The rows of a Parquet file, as JSON objects.

use std::fs::File;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use parquet::basic::{ConvertedType, Repetition};
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;
use parquet::schema::types::Type;
use serde_json::Value;

use super::{Object, Record, without_nulls};
use crate::text_file::quoted;

/// How many values of a column are decoded at a time. Each may be a long document.
const BATCH: usize = 32;

pub fn read(
    path: &Path,
    is_read: impl Fn(&str) -> bool,
    mut each: impl FnMut(Record) -> Result<()>,
) -> Result<()> {
    let file = File::open(path)?;
    let file = unless_damaged(|| SerializedFileReader::new(file))?;
    let schema = file.metadata().file_metadata().schema();
    let columns = schema.get_fields().iter();
    let blank = Object::from_iter(columns.clone().map(|own| (own.name().into(), Value::Null)));
    // The other columns may be large, or of types that JSON lacks.
    let read = columns.filter(|column| is_read(column.name())).cloned().collect();
    let read = Type::group_type_builder(schema.name()).with_fields(read).build()?;
    let mut rows = unless_damaged(|| file.get_row_iter(Some(read)))?.with_batch_size(BATCH);
    let mut number = 0;
    while let Some(row) = unless_damaged(|| rows.next().transpose())? {
        number += 1;
        let (mut columns, mut bytes, mut fault) = (blank.clone(), 0, None);
        for (name, field) in row.get_column_iter() {
            match value(field, member(Some(schema), name), &mut bytes) {
                Ok(value) => columns[name] = value,
                Err(cause) => fault = Some(cause.context(quoted(name))),
            }
        }
        each(Record { number, bytes, columns, long_text: None, fault })?;
    }
    Ok(())
}

/// The reader of rows panics on some files that contradict themselves.
fn unless_damaged<T>(read: impl FnOnce() -> parquet::errors::Result<T>) -> Result<T> {
    let outcome = catch_unwind(AssertUnwindSafe(read)).map_err(|_| anyhow!("its reader failed"));
    outcome.and_then(|read| Ok(read?)).context("it is not a whole Parquet file that can be read")
}

fn members(of: Option<&Type>) -> impl DoubleEndedIterator<Item = &Type> {
    of.filter(|of| of.is_group()).into_iter().flat_map(Type::get_fields).map(|own| &**own)
}

fn member<'a>(of: Option<&'a Type>, name: &str) -> Option<&'a Type> {
    members(of).find(|own| own.name() == name)
}

/// The type of a list's items, or of a map's values: the last field of the repeated group within it.
fn item(of: Option<&Type>) -> Option<&Type> {
    let repeated =
        members(of).find(|own| own.get_basic_info().repetition() == Repetition::REPEATED);
    members(repeated).next_back()
}

/// `of` is the field's type in the schema. Adds the size of the value to `bytes`.
fn value(field: &Field, of: Option<&Type>, bytes: &mut usize) -> Result<Value> {
    let is_json = of.is_some_and(|of| of.get_basic_info().converted_type() == ConvertedType::JSON);
    let value = match field {
        // `datasets` stores a field so if its values differ in shape.
        Field::Str(text) if is_json && !text.is_empty() => {
            *bytes += text.len();
            return serde_json::from_str(text).context("it has the type JSON, and is not that");
        }
        Field::Null => Value::Null,
        Field::Bool(on) => (*on).into(),
        Field::Byte(number) => (*number).into(),
        Field::Short(number) => (*number).into(),
        Field::Int(number) => (*number).into(),
        Field::Long(number) => (*number).into(),
        Field::UByte(number) => (*number).into(),
        Field::UShort(number) => (*number).into(),
        Field::UInt(number) => (*number).into(),
        Field::ULong(number) => (*number).into(),
        Field::Float16(number) => number.to_f32().into(),
        Field::Float(number) => (*number).into(),
        Field::Double(number) => (*number).into(),
        Field::Str(text) => text.as_str().into(),
        Field::Bytes(text) => match std::str::from_utf8(text.data()) {
            Ok(text) => text.into(),
            Err(_) => bail!("it has bytes that are not UTF-8"),
        },
        Field::ListInternal(list) => {
            list.elements().iter().map(|own| value(own, item(of), bytes)).collect::<Result<_>>()?
        }
        // A struct has the fields of every row's objects, with a null for those that this one lacks.
        Field::Group(row) => {
            let pairs = row.get_column_iter();
            let pairs = pairs
                .map(|(name, field)| Ok((name.clone(), value(field, member(of, name), bytes)?)));
            without_nulls(pairs.collect::<Result<_>>()?).into()
        }
        Field::MapInternal(map) => {
            let pairs = map.entries().iter().map(|(key, field)| match key {
                Field::Str(key) => Ok((key.clone(), value(field, item(of), bytes)?)),
                key => Ok((key.to_string(), value(field, item(of), bytes)?)),
            });
            pairs.collect::<Result<Object>>()?.into()
        }
        date_or_decimal => date_or_decimal.to_string().into(),
    };
    *bytes += 8 + value.as_str().map_or(0, str::len);
    Ok(value)
}
