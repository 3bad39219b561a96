//! The size of the cache that a CPU's core has to itself: this machine's, and those of processors that a target can name.

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// The size of L2 if nothing tells it.
const DEFAULT_L2_BYTES: usize = 512 * KIB;
/// A smaller L2 counts as this large.
const MIN_L2_BYTES: usize = 256 * KIB;
/// A larger L2 is shared between cores.
const MAX_L2_BYTES: usize = 2 * MIB;
/// Up to six of Apple's fast cores share 12 or 16 MiB.
const APPLE_L2_BYTES: usize = 2 * MIB;

/// A processor that libraries are often exported for from another kind of machine.
pub(super) struct Processor {
    /// The name that follows `cpu:`. A printed target has only the name of the instructions.
    pub name: &'static str,
    pub instructions: &'static str,
    pub l2_bytes: usize,
}

pub(super) const PROCESSORS: [Processor; 4] = [
    Processor { name: "apple", instructions: "neon-dot", l2_bytes: APPLE_L2_BYTES },
    Processor { name: "graviton2", instructions: "neon-dot", l2_bytes: MIB },
    Processor { name: "graviton3", instructions: "neon-dot", l2_bytes: MIB },
    Processor { name: "graviton4", instructions: "neon-dot", l2_bytes: 2 * MIB },
];

pub(super) fn host_l2_bytes() -> usize {
    l2_bytes_of_first_core()
        .or_else(l2_bytes_of_this_core)
        .unwrap_or(DEFAULT_L2_BYTES)
        .clamp(MIN_L2_BYTES, MAX_L2_BYTES)
}

/// Only Linux tells this. It is preferred, since a processor may have cores of several kinds.
fn l2_bytes_of_first_core() -> Option<usize> {
    let text = std::fs::read_to_string("/sys/devices/system/cpu/cpu0/cache/index2/size").ok()?;
    Some(text.trim().strip_suffix('K')?.parse::<usize>().ok()? * KIB)
}

#[cfg(target_arch = "x86_64")]
fn l2_bytes_of_this_core() -> Option<usize> {
    let cache = raw_cpuid::CpuId::new().get_cache_parameters()?.find(|cache| cache.level() == 2)?;
    Some(cache.associativity() * cache.physical_line_partitions() * cache.coherency_line_size() * cache.sets())
}

#[cfg(not(target_arch = "x86_64"))]
fn l2_bytes_of_this_core() -> Option<usize> {
    cfg!(target_vendor = "apple").then_some(APPLE_L2_BYTES)
}

#[cfg(test)]
mod tests {
    use crate::Target;

    #[test]
    fn a_processor_has_its_own_cache_and_prints_as_its_instructions() {
        for (name, mebibytes) in [("cpu:apple", 2), ("cpu:graviton3", 1)] {
            let target: Target = name.parse().unwrap();
            assert_eq!((target.l2_bytes(), target.vector_registers()), (mebibytes << 20, 32));
            assert_eq!(target.to_string(), "cpu:neon-dot");
        }
    }
}
