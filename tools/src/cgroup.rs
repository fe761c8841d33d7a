//! How much memory this process may use: the least of the machine's and of every limit on its cgroups.

use std::path::{Path, PathBuf};

use procfs::{Current, Meminfo};

pub fn memory_limit_bytes() -> anyhow::Result<usize> {
    let read = |path: &Path| std::fs::read_to_string(path).ok();
    let machine = Meminfo::current()?.mem_total;
    Ok(least_limit(read).map_or(machine, |limit| limit.min(machine)) as usize)
}

fn least_limit(read: impl Fn(&Path) -> Option<String>) -> Option<u64> {
    let (groups, mounts) = (read(Path::new("/proc/self/cgroup"))?, read(Path::new("/proc/self/mountinfo"))?);
    let files = mounts.lines().filter_map(|mount| limit_files(mount, &groups)).flatten();
    // "max" is no number, and no limit.
    files.filter_map(|file| read(&file)?.trim().parse().ok()).min()
}

/// The files under one mount that may limit the process, from its own cgroup up.
fn limit_files(mount: &str, groups: &str) -> Option<Vec<PathBuf>> {
    let (place, kind) = mount.split_once(" - ")?;
    let (mut place, mut kind) = (place.split(' ').skip(3), kind.split(' '));
    let (root, point) = (unescape(place.next()?), unescape(place.next()?));
    let (controller, names): (_, &[_]) = match (kind.next()?, kind.nth(1)?) {
        // Past `memory.high` a process is not killed, but all but stopped.
        ("cgroup2", _) => ("", &["memory.max", "memory.high"]),
        ("cgroup", options) if lists(options, "memory") => ("memory", &["memory.limit_in_bytes"]),
        _ => return None,
    };
    let own = groups.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        lists(controllers, controller).then_some(Path::new(path))
    })?;
    // A container's mount starts at its own cgroup.
    let directories = own.strip_prefix(root).ok()?.ancestors().map(|below| point.join(below));
    Some(directories.flat_map(|directory| names.iter().map(move |name| directory.join(name))).collect())
}

fn lists(list: &str, item: &str) -> bool {
    list.split(',').any(|listed| listed == item)
}

fn unescape(path: &str) -> PathBuf {
    path.replace("\\040", " ").replace("\\134", "\\").into()
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    const V2: &str = "30 24 0:26 / /cg rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate";

    fn limit(groups: &str, mounts: &str, files: &[(&str, &str)]) -> Option<u64> {
        let all = [&[("/proc/self/cgroup", groups), ("/proc/self/mountinfo", mounts)], files].concat();
        super::least_limit(|path| all.iter().find(|(name, _)| Path::new(name) == path).map(|(_, text)| (*text).into()))
    }

    #[test]
    fn the_least_limit_on_the_way_up_counts() {
        let files = [("/cg/a/b/memory.max", "max\n"), ("/cg/a/memory.max", "500\n"), ("/cg/c/memory.max", "1\n")];
        assert_eq!(limit("0::/a/b\n", V2, &files), Some(500));
        assert_eq!(limit("0::/a/b\n", V2, &[files[1], ("/cg/a/b/memory.high", "400\n")]), Some(400));
        assert_eq!(limit("0::/\n", V2, &[("/cg/memory.max", "300\n")]), Some(300));
        assert_eq!(limit("0::/d\n", V2, &files), None);
    }

    #[test]
    fn version_1_is_found_beside_version_2_and_from_inside_a_container() {
        let mounts = |root| format!("{V2}\n31 24 0:27 {root} /v1 rw - cgroup cgroup rw,memory\n");
        let groups = "5:cpu:/other\n4:memory:/pod/box\n0::/\n";
        let files = [("/v1/pod/box/memory.limit_in_bytes", "900\n"), ("/v1/pod/memory.limit_in_bytes", "700\n")];
        assert_eq!(limit(groups, &mounts("/"), &files), Some(700));
        assert_eq!(limit(groups, &mounts("/pod/box"), &[("/v1/memory.limit_in_bytes", "600\n")]), Some(600));
    }
}
