//! The allocator, which is also the buffer pool.
//!
//! A direct write from huge pages is a few long runs of physical memory, where one from small pages is hundreds of
//! short ones, and a virtual disk takes the first twice as fast. Giving a freed buffer back to the kernel splits its
//! huge page, so free memory is kept until the work that needed it is over.
#![allow(unsafe_code)]

use std::ffi::c_long;

use libmimalloc_sys::{mi_collect, mi_option_set, mi_option_t};
pub use mimalloc::MiMalloc as Allocator;

/// `mi_option_purge_delay`, which the bindings leave out.
const PURGE_DELAY: mi_option_t = 15;
const KEPT_FOR_MS: c_long = 3_600_000;

/// Keeps free memory until [`release_unused`]. Call it before other threads start.
pub fn keep_huge_pages() {
    // SAFETY: this stores one number, and takes any.
    unsafe { mi_option_set(PURGE_DELAY, KEPT_FOR_MS) }
}

/// Gives free memory back to the kernel.
pub fn release_unused() {
    // SAFETY: any thread may call it at any time, and it touches no memory that is in use.
    unsafe { mi_collect(true) }
}

/// Joins the small pages at these addresses into huge ones again, where the kernel can.
pub fn mend_huge_pages(addresses: std::ops::Range<usize>) {
    const MADV_COLLAPSE: libc::c_int = 25;
    const HUGE_PAGE: usize = 2 << 20;
    // One at a time, since the kernel gives up on a range at its first page that is not in use.
    for start in (addresses.start.next_multiple_of(HUGE_PAGE)..addresses.end).step_by(HUGE_PAGE) {
        // SAFETY: this advice changes no content and no protection, and the kernel checks the range.
        unsafe { libc::madvise(std::ptr::without_provenance_mut(start), HUGE_PAGE, MADV_COLLAPSE) };
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_option_is_the_one_that_defaults_to_a_second() {
        // SAFETY: this reads one number.
        assert_eq!(unsafe { libmimalloc_sys::mi_option_get(super::PURGE_DELAY) }, 1000);
    }
}
