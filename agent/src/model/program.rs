//! The programs that a job has run.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::sums::Sign;

/// The name for the programs that are not listed apart.
pub const OTHER_PROGRAMS: &str = "(others)";
pub const MOST_PROGRAMS: usize = 16;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Program {
    /// The kernel's name for it, which is the start of its file's name.
    pub name: String,
    pub runs: u64,
    pub cpu_seconds: f64,
    /// Of its largest process, and for how long that process has run at least.
    pub peak_memory_bytes: Option<u64>,
    pub peak_run_seconds: Option<u64>,
}

impl Program {
    fn merge(&mut self, other: &Self, sign: Sign) {
        self.runs = sign.apply(self.runs, other.runs);
        self.cpu_seconds = sign.apply(self.cpu_seconds, other.cpu_seconds);
        if other.peak_memory_bytes >= self.peak_memory_bytes {
            self.peak_memory_bytes = other.peak_memory_bytes.filter(|_| sign == Sign::Plus);
            self.peak_run_seconds = other.peak_run_seconds.filter(|_| sign == Sign::Plus);
        }
    }
}

pub fn merge_programs(own: &[Program], others: &[Program], sign: Sign) -> Arc<[Program]> {
    let mut programs = own.to_vec();
    for other in others {
        match programs.iter_mut().find(|own| own.name == other.name) {
            Some(own) => own.merge(other, sign),
            None => programs.extend((sign == Sign::Plus).then(|| other.clone())),
        }
    }
    main_programs(programs, MOST_PROGRAMS)
}

/// The programs with the most CPU time, and a quarter as many with the most memory, ordered by CPU time. The rest are
/// summed up, so the list still adds up to the whole.
pub fn main_programs(mut programs: Vec<Program>, most: usize) -> Arc<[Program]> {
    let by_cpu = |a: &Program, b: &Program| b.cpu_seconds.total_cmp(&a.cpu_seconds);
    programs.retain(|program| program.runs > 0 || program.cpu_seconds > 0.0);
    programs.sort_by(by_cpu);
    if programs.len() > most {
        let mut rest: Vec<_> = programs.extract_if(.., |program| program.name == OTHER_PROGRAMS).collect();
        programs[(most - 1) * 4 / 5..].sort_by_key(|program| std::cmp::Reverse(program.peak_memory_bytes));
        rest.extend(programs.drain((most - 1).min(programs.len())..));
        let mut others = Program { name: OTHER_PROGRAMS.into(), ..Program::default() };
        rest.iter().for_each(|program| others.merge(program, Sign::Plus));
        programs.push(others);
        programs.sort_by(by_cpu);
    }
    programs.into()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn program(name: impl ToString, cpu_seconds: u32, bytes: u64) -> Program {
        let (name, peak_memory_bytes) = (name.to_string(), Some(bytes));
        Program { name, runs: 1, cpu_seconds: cpu_seconds.into(), peak_memory_bytes, peak_run_seconds: Some(bytes) }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_bounded_list_adds_up_and_names_the_busiest_and_the_largest(
            uses in proptest::collection::vec((0..1000_u32, 0..1000_u64), 1..70),
            most in 4..=MOST_PROGRAMS,
        ) {
            let all: Vec<_> = uses.iter().zip(0..).map(|(&(cpu, bytes), name)| program(name, cpu, bytes)).collect();
            let main = main_programs(main_programs(all.clone(), MOST_PROGRAMS).to_vec(), most);
            let sums = |list: &[Program]| list.iter().fold((0, 0.0), |sum, it| (sum.0 + it.runs, sum.1 + it.cpu_seconds));
            let tops = |list: &[Program]| {
                let named = || list.iter().filter(|program| program.name != OTHER_PROGRAMS);
                (named().map(|it| it.cpu_seconds as u64).max(), named().map(|it| it.peak_memory_bytes).max())
            };
            prop_assert!(main.len() <= most && main.is_sorted_by(|a, b| a.cpu_seconds >= b.cpu_seconds));
            prop_assert_eq!((sums(&main), tops(&main)), (sums(&all), tops(&all)));
        }
    }

    #[test]
    fn an_earlier_jobs_runs_and_peaks_are_taken_out() {
        let earlier = [program("sh", 1, 9), program("old", 5, 5), program("sort", 1, 1)];
        let both = merge_programs(&earlier, &[program("sh", 2, 3), program("sort", 4, 7)], Sign::Plus);
        let unknown_peak = Program { peak_memory_bytes: None, peak_run_seconds: None, ..program("sh", 2, 0) };
        assert_eq!(*merge_programs(&both, &earlier, Sign::Minus), [program("sort", 4, 7), unknown_peak]);
    }
}
