//! The values that keep the negotiator's concurrency limits true.

use crate::config::Volume;

/// One slot's share of a limit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Holding {
    pub units: f64,
    /// What its job has added to the volume, if that is known.
    pub growth_bytes: Option<i64>,
}

/// What a job has written of its reservation is gone from the free space and still reserved, so it is given back once.
pub fn of_volume(volume: &Volume, free_bytes: u64, holdings: &[Holding]) -> f64 {
    let units = |bytes: f64| bytes / volume.unit as f64;
    let written = |holding: &Holding| units(holding.growth_bytes.unwrap_or(0).max(0) as f64).min(holding.units);
    (units(free_bytes as f64 - volume.margin as f64) + holdings.iter().map(written).sum::<f64>()).max(0.0)
}

pub fn of_licence(free: u64, holdings: &[Holding]) -> f64 {
    free as f64 + holdings.iter().map(|holding| holding.units).sum::<f64>()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::config::Config;

    fn volume() -> Volume {
        Config::parse("[[volumes]]\nname = 'v'\npath = '/v'\nunit = '1'\nmargin = '5'").unwrap().volumes.remove(0)
    }

    #[test]
    fn only_what_is_known_and_reserved_is_given_back() {
        let limit = |free, growth_bytes| of_volume(&volume(), free, &[Holding { units: 40.0, growth_bytes }]);
        assert_eq!([None, Some(-9), Some(30), Some(70)].map(|growth| limit(50, growth)), [45.0, 45.0, 75.0, 85.0]);
        assert_eq!(limit(0, None), 0.0);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn writing_within_a_reservation_leaves_the_limit_alone(jobs in prop::collection::vec((0_u32..99, 0_u32..99), 0..9)) {
            let holding = |&(written, left): &(u32, u32)| Holding { units: (written + left).into(), growth_bytes: Some(written.into()) };
            let free = 2000 - jobs.iter().map(|(written, _)| u64::from(*written)).sum::<u64>();
            prop_assert_eq!(of_volume(&volume(), free, &jobs.iter().map(holding).collect::<Vec<_>>()), 1995.0);
        }
    }
}
