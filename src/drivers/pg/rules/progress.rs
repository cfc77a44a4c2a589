//! Asking a server how far it has come in the write-ahead log. Any role may.

use crate::Position;
use crate::driver::Progress;
use std::time::Duration;

/// Selects whole numbers in one text, which every client can read in one round trip.
///
/// A primary gives its insert position, since an asynchronous commit returns before it is flushed.
/// A standby's timeline is in `pg_stat_wal_receiver` for a role that may read statistics. For any
/// other it is in the control file, which may be a restartpoint late.
pub(crate) const PROGRESS: &str = "\
    SELECT concat_ws(' ', s.system_identifier, (extract(epoch FROM pg_catalog.pg_postmaster_start_time()) * 1e6)::bigint, \
        pg_catalog.current_setting('wal_block_size'), pg_catalog.pg_size_bytes(pg_catalog.current_setting('wal_segment_size')), \
        standby::int, CASE WHEN standby THEN concat_ws(' ', \
            greatest((SELECT received_tli FROM pg_catalog.pg_stat_wal_receiver), \
                (pg_catalog.pg_control_recovery()).min_recovery_end_timeline, (pg_catalog.pg_control_checkpoint()).timeline_id), \
            pg_catalog.pg_last_wal_replay_lsn() - '0/0', 0, \
            (1e3 * extract(epoch FROM pg_catalog.clock_timestamp() \
                - coalesce(pg_catalog.pg_last_xact_replay_timestamp(), (pg_catalog.pg_control_checkpoint()).checkpoint_time)))::bigint) \
        ELSE concat_ws(' ', \
            ('x' || left(pg_catalog.pg_walfile_name(pg_catalog.pg_current_wal_flush_lsn()), 8))::bit(32)::bigint, \
            pg_catalog.pg_current_wal_insert_lsn() - '0/0', pg_catalog.pg_current_wal_flush_lsn() - '0/0', 0) END) \
    FROM pg_catalog.pg_control_system() s, pg_catalog.pg_is_in_recovery() standby";

/// Has a primary flush its log. A transaction with an id leaves a commit record, and the server flushes up to
/// that within `wal_writer_delay`. Servers before 13 know only this name.
pub(crate) const FLUSH_LOG: &str = "SELECT pg_catalog.txid_current()";

const PAGE_HEADER: u64 = 24;
const SEGMENT_HEADER: u64 = 40;

/// Reads the answer to [`PROGRESS`].
pub(crate) fn read_progress(text: &str) -> Option<Progress> {
    let numbers: Option<Vec<i128>> = text.split(' ').map(|it| it.parse().ok()).collect();
    let [cluster, started, page, segment, standby, timeline, offset, flushed, age] =
        numbers?.try_into().ok()?;
    let [page, segment, offset, flushed] = [page, segment, offset, flushed].map(u64::try_from);
    let (timeline, offset) = (timeline.try_into().ok()?, offset.ok()?);
    // On a new page the insert position is past the header, where no replay ever ends.
    let header = match (offset.checked_rem(segment.ok()?)?, offset.checked_rem(page.ok()?)?) {
        (SEGMENT_HEADER, _) => SEGMENT_HEADER,
        (_, PAGE_HEADER) => PAGE_HEADER,
        _ => 0,
    };
    let mut progress = Progress::new(Position::new(timeline, offset - header));
    progress.sendable = Position::new(timeline, flushed.ok()?);
    progress.is_standby = standby == 1;
    // The two servers' clocks may differ.
    progress.age = Duration::from_millis(age.try_into().unwrap_or(0));
    progress.cluster = cluster as u64;
    progress.instance = started as u64;
    Some(progress)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn position(offset: u64) -> Option<Position> {
        let text = format!("-7 1 8192 16777216 0 2 {offset} 0 0");
        read_progress(&text).map(|progress| progress.position)
    }

    #[test]
    fn a_position_just_past_a_header_counts_as_the_end_of_the_page_before() {
        let segment = 3 << 24;
        let cases = [(8192 + 24, 8192), (segment + 40, segment), (8192 + 40, 8192 + 40)];
        for (offset, expected) in cases {
            assert_eq!(position(offset), Some(Position::new(2, expected)));
        }
    }

    #[test]
    fn an_answer_with_a_part_missing_or_out_of_range_says_nothing() {
        for text in ["", "1 1 8192 64 1 1 0 0", "1 1 0 0 0 1 9 9 0", "1 1 8192 64 0 1 -9 9 0"] {
            assert_eq!(read_progress(text), None, "{text}");
        }
    }
}
