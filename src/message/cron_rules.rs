//! Checks on a new schedule's expression and zone. They refuse a schedule that might tick at other times than its author
//! meant, and suggest what to write instead.
//!
//! An expression that passes is stored exactly as it was typed, so every release that shares the root reads it in the
//! same way. These checks do not apply to stored or imported schedules.

use std::ops::RangeInclusive;
use std::time::Duration;

use croner::parser::CronParser;
use jiff::tz::TimeZone;

use crate::base::{Error, Result, format_duration, parse_duration};

const NICKNAMES: [&str; 7] = ["@hourly", "@daily", "@midnight", "@weekly", "@monthly", "@yearly", "@annually"];
const FORM: &str = "write minute, hour, day, month and weekday, as in \"30 2 * * MON-FRI\", or a word such as @daily";
const WEEKDAY_NAMES: [&str; 7] = ["SUNDAY", "MONDAY", "TUESDAY", "WEDNESDAY", "THURSDAY", "FRIDAY", "SATURDAY"];
#[rustfmt::skip]
const MONTH_NAMES: [&str; 12] = [
    "JANUARY", "FEBRUARY", "MARCH", "APRIL", "MAY", "JUNE",
    "JULY", "AUGUST", "SEPTEMBER", "OCTOBER", "NOVEMBER", "DECEMBER",
];

/// The outcome of a check. An error gives the cause, and what to write instead.
type Refusal = Result<(), String>;

pub(super) fn check_expression(text: &str) -> Result<()> {
    let words = Vec::from_iter(text.split_whitespace());
    let outcome = match words[..] {
        [first, ..] if first.contains("TZ=") => {
            Err(format!("give the zone separately, with --zone or zone(), and write {:?}", words[1..].join(" ")))
        }
        [first, ..] if first.starts_with('@') => check_nickname(first, &words[1..].join(" ")),
        _ => check_shape(&words).and_then(|()| Expression(words).check()),
    };
    outcome
        .map_err(|cause| Error::invalid(format_args!("{text:?} is not a cron expression that coordq takes: {cause}")))
}

pub(super) fn check_zone(name: &str) -> Result<()> {
    // These names are in the zone database, but EST ignores summer time, and `localtime` differs from one consumer to the
    // next.
    let is_any = |names: &[&str]| names.iter().any(|listed| listed.eq_ignore_ascii_case(name));
    let is_misleading = is_any(&["EST", "MST", "HST", "CET", "EET", "MET", "WET"]);
    let is_placeholder = is_any(&["localtime", "posixrules", "Factory", "Etc/Unknown"]);
    let cause = match name {
        _ if TimeZone::get(name).is_ok() && !is_misleading && !is_placeholder => return Ok(()),
        "" => "the name is empty",
        _ if name.contains(['+', '-']) && name.ends_with(|c: char| c.is_ascii_digit()) => {
            "an offset does not say when summer time begins"
        }
        _ if name.len() <= 4 => "an abbreviation does not say which place's summer time to follow",
        _ => "no place has that name in the IANA database",
    };
    Err(Error::invalid(format_args!("{name:?} is not a time zone: {cause}; write UTC, or a name such as Europe/Paris")))
}

fn check_nickname(word: &str, rest: &str) -> Refusal {
    match &*word.to_ascii_lowercase() {
        "@reboot" => Err("@reboot is not a time; publish the message when the program starts".to_owned()),
        "@every" => {
            let advice = parse_duration(rest).map_or_else(|_| FORM.to_owned(), advice_for_interval);
            Err(format!("@every is not supported, since a schedule names times on the clock; {advice}"))
        }
        known if NICKNAMES.contains(&known) && rest.is_empty() => Ok(()),
        known if NICKNAMES.contains(&known) => Err(surplus(rest, word)),
        _ => Err(format!("the supported @ words are {}", NICKNAMES.join(", "))),
    }
}

/// The error for extra text, `rest`, that follows a whole expression.
fn surplus(rest: &str, expression: &str) -> String {
    format!("{rest:?} is not part of a schedule; write {expression:?}, and give a command or a zone separately")
}

fn advice_for_interval(interval: Duration) -> String {
    let forms = [(1, 60, "*/N * * * * *"), (60, 60, "*/N * * * *"), (3600, 24, "0 */N * * *"), (86_400, 1, "@daily")];
    let form = forms.into_iter().chain([(7 * 86_400, 1, "@weekly")]).rev().find_map(|(unit_s, cycle, form)| {
        let step = interval.as_secs() / unit_s;
        let fits = step > 0 && interval == Duration::from_secs(step * unit_s) && cycle % step == 0;
        fits.then(|| form.replace('N', &step.to_string()))
    });
    let interval = format_duration(interval);
    match form {
        Some(form) => format!("for every {interval}, write {form:?}"),
        None => format!(
            "no one expression ticks every {interval}, so add several schedules, or use a step that fits, as in \
             \"*/30 * * * *\" or \"0 */2 * * *\""
        ),
    }
}

/// Checks that the words are five to seven cron fields, with nothing after them.
fn check_shape(words: &[&str]) -> Refusal {
    let is_field = |word: &&str| {
        let is_name = |name: &str| WEEKDAY_NAMES.iter().any(|full| name.len() >= 3 && full.starts_with(name));
        let word = word.to_ascii_uppercase();
        let mut names = word.split(|c: char| !c.is_alphabetic()).map(|name| name.trim_end_matches('L'));
        !word.starts_with('#') && names.all(|name| name.is_empty() || is_name(name))
    };
    if let Some(end) = (5..words.len().min(8)).find(|&index| !is_field(&words[index])) {
        return Err(surplus(&words[end..].join(" "), &words[..end].join(" ")));
    }
    let is_year = |word: &str| word.split(['-', ',', '/']).next().is_some_and(|first| YEAR.value(first).is_some());
    let is_weekday =
        |word: &str| word == "?" || WEEKDAY_NAMES.iter().any(|name| word.to_ascii_uppercase().starts_with(&name[..3]));
    match *words {
        // This looks like an AWS expression, whose six fields end with the year.
        [_, _, day, _, weekday, last] if is_year(last) || day == "?" || is_weekday(weekday) => Err(format!(
            "six fields begin with the second, and have no year; to end with the year, write seven: \"0 {}\"",
            words.join(" ")
        )),
        _ if (5..=7).contains(&words.len()) => Ok(()),
        _ => Err(format!("it has {} fields; {FORM}", words.len())),
    }
}

/// One field of a cron expression, such as the minute, and the values that it accepts.
#[derive(PartialEq)]
struct Field {
    name: &'static str,
    values: RangeInclusive<u32>,
    /// The names of the values, starting with the lowest. An expression uses the first three letters of a name.
    value_names: &'static [&'static str],
    /// The period after which the field's steps start again, such as "hour" for the minute.
    period: &'static str,
    /// The seconds between two consecutive values. Only the second, the minute and the hour have this.
    unit_s: Option<u64>,
    /// A description of the accepted values, for error messages.
    form: &'static str,
}

const SECOND: Field =
    Field { name: "second", values: 0..=59, value_names: &[], period: "minute", unit_s: Some(1), form: "0 to 59" };
const MINUTE: Field = Field { name: "minute", period: "hour", unit_s: Some(60), ..SECOND };
const HOUR: Field =
    Field { name: "hour", values: 0..=23, period: "day", unit_s: Some(3600), form: "0 to 23", ..SECOND };
const DAY: Field =
    Field { name: "day", values: 1..=31, period: "month", unit_s: None, form: "1 to 31, L, LW or 15W", ..SECOND };
const MONTH: Field = Field {
    name: "month",
    values: 1..=12,
    value_names: &MONTH_NAMES,
    period: "year",
    unit_s: None,
    form: "1 to 12 or JAN to DEC",
};
const WEEKDAY: Field = Field {
    name: "weekday",
    values: 0..=6,
    value_names: &WEEKDAY_NAMES,
    period: "week",
    unit_s: None,
    form: "SUN to SAT, 0 to 7, MON#2 or FRIL",
};
const YEAR: Field = Field { name: "year", values: 1970..=5000, period: "range", form: "1970 to 5000", ..DAY };
const FIELDS: [Field; 7] = [SECOND, MINUTE, HOUR, DAY, MONTH, WEEKDAY, YEAR];

/// A cron expression, split into its five to seven fields.
struct Expression<'a>(Vec<&'a str>);

impl Expression<'_> {
    fn check(&self) -> Refusal {
        self.check_weekday_numbers()?;
        for (field, text) in self.fields() {
            for item in text.trim_start_matches('+').split(',') {
                // Gives the whole expression, with another text in place of this item.
                let with_item = |new: &str| {
                    let items = text.trim_start_matches('+').split(',').map(|old| if old == item { new } else { old });
                    let prefix = if text.starts_with('+') { "+" } else { "" };
                    self.with(field, &format!("{prefix}{}", Vec::from_iter(items).join(",")))
                };
                field.check_item(&item.to_ascii_uppercase(), with_item)?;
            }
            field.check_syntax(text)?;
        }
        self.check_day_fields()
    }

    fn fields(&self) -> impl Iterator<Item = (&'static Field, &str)> {
        FIELDS.iter().skip(usize::from(self.0.len() == 5)).zip(self.0.iter().copied())
    }

    fn text_of(&self, wanted: &Field) -> &str {
        self.fields().find(|(field, _)| *field == wanted).map_or("*", |(_, text)| text)
    }

    /// The whole expression, with `new` as the text of the field `changed`.
    fn with(&self, changed: &Field, new: &str) -> String {
        Vec::from_iter(self.fields().map(|(field, old)| if field == changed { new } else { old })).join(" ")
    }

    /// Refuses weekday numbers in an expression that looks like Quartz's, because Sunday is 1 in Quartz and 0 in cron.
    fn check_weekday_numbers(&self) -> Refusal {
        let weekdays = self.text_of(&WEEKDAY);
        let looks_like_quartz =
            self.text_of(&DAY) == "?" || self.0.len() == 7 || self.0.len() == 6 && weekdays.contains(['#', 'L', 'l']);
        // A 0 has no name in Quartz's numbering, and so shows that the author uses cron's numbering.
        match (name_weekdays(weekdays, 1), name_weekdays(weekdays, 0)) {
            (Some(quartz), Some(cron)) if looks_like_quartz && quartz != cron => Err(format!(
                "it looks like Quartz, where Sunday is 1, but in cron Monday is 1; name the weekdays: {:?} for Quartz's \
                 meaning, or {:?} for cron's",
                self.with(&WEEKDAY, &quartz),
                self.with(&WEEKDAY, &cron),
            )),
            _ => Ok(()),
        }
    }

    /// Refuses day fields on which crons disagree. If both day fields are restricted, croner ticks when either field
    /// matches. A Linux crontab does the same unless one of the fields begins with `*`, in which case both must match.
    fn check_day_fields(&self) -> Refusal {
        let (days, weekdays) = (self.text_of(&DAY), self.text_of(&WEEKDAY));
        let is_restricted = |text: &str| !matches!(text.split(',').next(), Some("*" | "?"));
        let has_star = days.starts_with('*') || weekdays.starts_with('*');
        if !(has_star && is_restricted(days) && is_restricted(weekdays)) || weekdays.starts_with('+') {
            return Ok(());
        }
        let (days_from_range, weekdays_from_range) = (days.replace('*', "1-31"), weekdays.replace('*', "SUN-SAT"));
        let with_days = self.with(&DAY, &days_from_range);
        Err(format!(
            "crons disagree on whether a day must match both {days} and {weekdays}, or either; write {:?} for both, or \
             {:?} for either",
            self.with(&WEEKDAY, &format!("+{weekdays}")),
            Expression(with_days.split(' ').collect()).with(&WEEKDAY, &weekdays_from_range),
        ))
    }
}

/// The weekday field with names in place of numbers, where `sunday` is Sunday's number. `None` if a number has no name.
fn name_weekdays(text: &str, sunday: u32) -> Option<String> {
    let name_one = |part: &str| {
        // A weekday begins its part. A later number is a count, as in `5#2`.
        let rest = part.trim_start_matches(|c: char| c.is_ascii_digit());
        let Ok(number) = part[..part.len() - rest.len()].parse::<u32>() else { return Some(part.to_owned()) };
        let weekday = number.checked_sub(sunday).filter(|_| number <= 7)? % 7;
        Some(WEEKDAY.show(weekday, true) + rest)
    };
    text.split_inclusive([',', '-', '+']).map(name_one).collect()
}

impl Field {
    fn value(&self, text: &str) -> Option<u32> {
        let named = || (*self.values.start()..).zip(self.value_names).find(|(_, name)| name[..3] == *text);
        let is_valid = |value: &u32| self.values.contains(value) || *self == WEEKDAY && *value == 7;
        text.parse().ok().filter(is_valid).or_else(|| named().map(|(value, _)| value))
    }

    fn show(&self, value: u32, as_name: bool) -> String {
        let name = value.checked_sub(*self.values.start()).and_then(|index| self.value_names.get(index as usize));
        name.filter(|_| as_name).map_or_else(|| value.to_string(), |name| name[..3].to_owned())
    }

    /// Formats a range with a step, or a single value if the step reaches no second value.
    fn show_steps(&self, first: u32, end: u32, step: u32, as_names: bool) -> String {
        let last = first + end.saturating_sub(first) / step * step;
        match (self.show(first, as_names), self.show(last, as_names)) {
            (first, last) if first == last => first,
            (first, last) if step == 1 => format!("{first}-{last}"),
            (first, last) => format!("{first}-{last}/{step}"),
        }
    }

    fn malformed(&self, text: &str) -> String {
        let Self { name, form, .. } = self;
        format!("the {name} cannot be {text:?}; write {form}, or *, a list, a range or a step")
    }

    /// Asks croner about this field alone, so that the error can name the field.
    fn check_syntax(&self, text: &str) -> Refusal {
        let alone = FIELDS.each_ref().map(|field| if field == self { text } else { "*" }).join(" ");
        let has_stray_mark = text.contains('?') && text != "?";
        if has_stray_mark || CronParser::new().parse(&alone).is_err() { Err(self.malformed(text)) } else { Ok(()) }
    }

    /// Checks one item of a list, given in upper case. An item that this function cannot read is left to
    /// [`Self::check_syntax`].
    fn check_item(&self, item: &str, with_item: impl Fn(&str) -> String) -> Refusal {
        let (name, min, max) = (self.name, *self.values.start(), *self.values.end());
        let (range, step) = item.split_once('/').map_or((item, None), |(range, step)| (range, Some(step)));
        let step = match step.map(|step| step.trim_end_matches('L').split('#').next().unwrap_or(step).parse()) {
            Some(Ok(0) | Err(_)) => return Err(self.malformed(item)),
            step => step.and_then(Result::ok),
        };
        let as_names = *self == WEEKDAY || range.contains(char::is_alphabetic);
        let bounds = range.split_once('-').map(|(first, last)| (self.value(first), self.value(last)));
        match (bounds, self.value(range), step) {
            (Some((Some(first), Some(last))), _, step) => {
                // croner reads a range that ends with SUN as ending with 7.
                let last = if first > 0 && range.ends_with("-SUN") { 7 } else { last };
                if first <= last {
                    return step.map_or(Ok(()), |step| self.check_step(item, first..=last, step, with_item));
                }
                let items = match step {
                    _ if *self == YEAR => return Err(self.malformed(item)),
                    None if first <= max => {
                        vec![self.show_steps(first, max, 1, as_names), self.show_steps(min, last, 1, as_names)]
                    }
                    step => {
                        let values = (first..=max).chain(min..=last).step_by(step.unwrap_or(1) as usize);
                        values.map(|value| self.show(value, as_names)).collect()
                    }
                };
                Err(format!("the {name} range {item} cannot wrap round; write {:?}", with_item(&items.join(","))))
            }
            (_, Some(first), Some(step)) if step <= max - min => {
                let steps = self.show_steps(first, max, step, as_names);
                Err(format!("the step in {item} needs a range before it; write {:?}", with_item(&steps)))
            }
            (_, Some(first), Some(step)) if step > max - min + 1 => self.check_step(item, first..=max, step, with_item),
            (_, _, Some(step)) if range == "*" => self.check_star_step(item, step, with_item),
            (_, None, _) if *self == YEAR && item != "*" => Err(self.malformed(item)),
            _ => Ok(()),
        }
    }

    /// A step must reach a second value, unless it is a whole period, as `0-59/60` is.
    fn check_step(
        &self,
        item: &str,
        range: RangeInclusive<u32>,
        step: u32,
        with_item: impl Fn(&str) -> String,
    ) -> Refusal {
        let (Self { name, period, .. }, (first, last)) = (self, range.into_inner());
        let cycle = self.values.end() - self.values.start() + 1;
        if step <= (last - first).max(1) || step == cycle && *self != DAY {
            return Ok(());
        }
        let only = self.show(first, *self == WEEKDAY);
        let advice = match self.unit_s.filter(|_| step > cycle) {
            Some(unit_s) => advice_for_interval(Duration::from_secs(unit_s * u64::from(step))),
            None => format!("write a smaller step, or {:?}", with_item(&only)),
        };
        Err(format!(
            "the step in {item} is too large: it starts again each {period}, so it would match only {name} {only}; {advice}"
        ))
    }

    /// People read `*/N` as "every N", which is true only if N divides the number of values in the field.
    fn check_star_step(&self, item: &str, step: u32, with_item: impl Fn(&str) -> String) -> Refusal {
        let (Self { name, period, .. }, min, max) = (self, *self.values.start(), *self.values.end());
        if *self == YEAR && step > 1 {
            return Err(format!(
                "{item} does not say which year is the first; write a range, such as 2030-2100/{step}"
            ));
        }
        self.check_step(item, min..=max, step, &with_item)?;
        // No step fits every month, but `*/2` is the well-known way to write the odd days.
        let fits = if *self == DAY { step <= 2 } else { (max - min + 1) % step == 0 };
        if fits {
            return Ok(());
        }
        Err(format!(
            "the step in {item} does not fit: it starts again each {period}, so the ticks would not all be {step} \
             {unit}s apart; if that is what you mean, write {:?}",
            with_item(&self.show_steps(min, max, step, *self == WEEKDAY)),
            unit = if *self == WEEKDAY { "day" } else { name },
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clear_expressions_pass() {
        let expressions = "*/5 * * * *; */15 9-17 * * *; 0 9 * * 1-5; 0 0 */2 * *; @daily; @HOURLY; */60 * * * *; \
            0 */24 * * *; 0 0 1 */3 *; 0 0 1,15 * MON; 0 0 */2 * +1; 0 0 1-31/2 * 1; 0-56/7 * * * *; 5-59/10 * * * *; \
            0 0 * * sat-sun; 0 0 * * 5-7; 0 0 * * 5#3; 0 0 L * *; 0 0 15W * *; 0 0 * * FRIL; 0 0 * JUL *; 0 0 * * */7; \
            * * * * * *; */10 * * * * *; 0 0 9 * * 1-5; 0 0 12 ? * MON-FRI; 0 0 12 * * ?; 0 0 12 ? * 0; \
            0 0 12 ? * FRI#3; 0 0 0 1 1 * 2999; 0 0 0 1 1 ? *; 0 0 0 1 1 * 2030-2040/2; 00 09 * * 01";
        for expression in expressions.split("; ") {
            check_expression(expression).unwrap();
            CronParser::new().parse(expression).unwrap();
        }
    }

    #[test]
    fn a_refusal_names_the_cause_and_a_form_that_passes() {
        for (expression, cause, form) in [
            ("*/90 * * * *", "too large", "*/30 * * * *"),
            ("*/120 * * * *", "too large", "0 */2 * * *"),
            ("0-59/120 * * * *", "too large", "0 */2 * * *"),
            ("*/120 * * * * *", "too large", "*/2 * * * *"),
            ("0 */36 * * *", "no one expression ticks every 1day12h", "0 */2 * * *"),
            ("0 9-17/12 * * *", "too large", "0 9 * * *"),
            ("0 0 */31 * *", "too large", "0 0 1 * *"),
            ("0 0 1 */18 *", "too large", "0 0 1 1 *"),
            ("0 0 * * */14", "too large", "0 0 * * SUN"),
            ("*/45 * * * *", "does not fit", "0-45/45 * * * *"),
            ("1,*/7 * * * * *", "does not fit", "1,0-56/7 * * * * *"),
            ("0 */5 * * *", "does not fit", "0 0-20/5 * * *"),
            ("0 0 */14 * *", "does not fit", "0 0 1-29/14 * *"),
            ("0 0 1 */5 *", "does not fit", "0 0 1 1-11/5 *"),
            ("0 0 * * */2", "does not fit", "0 0 * * SUN-SAT/2"),
            ("0 0/5 * * * ?", "needs a range", "0 0-55/5 * * * ?"),
            ("0 0 */2 * 1", "both", "0 0 */2 * +1"),
            ("0 0 */2 * 1", "either", "0 0 1-31/2 * 1"),
            ("0 0 1-7 * */7", "both", "0 0 1-7 * +*/7"),
            ("0 0 13 * */1", "either", "0 0 13 * SUN-SAT/1"),
            ("0 0 12 ? * 2-6", "Quartz", "0 0 12 ? * MON-FRI"),
            ("0 0 12 ? * 02-06", "Quartz", "0 0 12 ? * MON-FRI"),
            ("0 12 ? * 2", "Quartz", "0 12 ? * TUE"),
            ("0 0 12 * * 6#3", "Quartz", "0 0 12 * * FRI#3"),
            ("0 0 12 ? * 6L", "Quartz", "0 0 12 ? * FRIL"),
            ("0 0 12 * * 1,7 2999", "Quartz", "0 0 12 * * SUN,SAT 2999"),
            ("0 0 * * FRI-MON", "wrap", "0 0 * * FRI-SAT,SUN-MON"),
            ("0 0 1 * +6-0", "wrap", "0 0 1 * +SAT,SUN"),
            ("0 0 * * 7-2", "wrap", "0 0 * * SUN,MON,TUE"),
            ("0 22-2 * * *", "wrap", "0 22-23,0-2 * * *"),
            ("0 22-4/2 * * *", "wrap", "0 22,0,2,4 * * *"),
            ("0 0 1 nov-feb *", "wrap", "0 0 1 NOV-DEC,JAN-FEB *"),
            ("0 0 1 1 * 2999", "no year", "0 0 0 1 1 * 2999"),
            ("0 9 * * MON *", "no year", "0 0 9 * * MON *"),
            ("0 12 * * ? *", "no year", "0 0 12 * * ? *"),
            ("0 2 * * * /usr/bin/backup --all", "command", "0 2 * * *"),
            ("0 2 * * * root monitor", "command", "0 2 * * *"),
            ("@daily backup", "command", "@daily"),
            ("@every 5m", "@every is not supported", "*/5 * * * *"),
            ("@every 24h", "@every is not supported", "@daily"),
            ("CRON_TZ=Asia/Tokyo 0 9 * * *", "--zone", "0 9 * * *"),
            ("TZ=UTC @daily", "--zone", "@daily"),
            ("", "0 fields", "30 2 * * MON-FRI"),
        ] {
            let error = check_expression(expression).unwrap_err().to_string();
            assert!(error.contains(cause) && error.contains(&format!("{form:?}")), "{error}");
            check_expression(form).unwrap();
        }
    }

    #[test]
    fn a_malformed_expression_is_refused_with_the_field_at_fault() {
        for (expression, cause) in [
            ("61 * * * *", "the minute cannot be \"61\"; write 0 to 59"),
            ("*/0 * * * *", "the minute cannot be"),
            ("0 24 * * *", "the hour cannot be"),
            ("0 0 ?/2 * MON", "the day cannot be"),
            ("0 0 1 0 *", "the month cannot be"),
            ("0 0 * * MONDAY", "write SUN to SAT"),
            ("0 0 0 * * MONDAY", "write SUN to SAT"),
            ("0 0 0 1 1 * 30", "the year cannot be"),
            ("0 0 0 1 1 * */4", "which year is the first"),
            ("@reboot", "when the program starts"),
            ("@fortnightly", "@weekly"),
        ] {
            let error = check_expression(expression).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }

    #[test]
    fn a_zone_is_utc_or_a_place() {
        for zone in ["UTC", "GMT", "Etc/UTC", "europe/paris", "Japan", "NZ", "US/Eastern", "Etc/GMT-2"] {
            check_zone(zone).unwrap();
        }
        for (zone, cause) in [
            ("", "empty"),
            ("EST", "abbreviation"),
            ("PDT", "abbreviation"),
            ("+02:00", "offset"),
            ("UTC-5", "offset"),
            ("localtime", "no place"),
            ("Etc/Unknown", "no place"),
        ] {
            let error = check_zone(zone).unwrap_err().to_string();
            assert!(error.contains(cause) && error.contains("Europe/Paris"), "{error}");
        }
    }
}
