//! How devices differ, in the ways that a program can trip over.

use millrace_transport::LinkKind::{self, InfiniBand, Iwarp, Roce};

use crate::chance;

#[derive(Clone, Copy, Debug)]
pub struct Profile {
    pub name: &'static str,
    links: &'static [LinkKind],
    pub has_windows: bool,
    pub max_inline: u32,
    pub max_send_elements: u32,
    pub max_read_elements: u32,
    pub max_receive_elements: u32,
    pub read_depth: u8,
    pub max_work_requests: u32,
    pub max_completions: u32,
    /// It refuses posts to a queue pair in error, and may never flush one.
    pub is_mute_in_error: bool,
    /// Destroying a queue pair takes its completions out of their queue.
    pub purges_completions: bool,
}

const MLX5: Profile = Profile {
    name: "devices like mlx5",
    links: &[InfiniBand, Roce],
    has_windows: true,
    max_inline: 512,
    max_send_elements: 30,
    max_read_elements: 30,
    max_receive_elements: 30,
    read_depth: 16,
    max_work_requests: 32768,
    max_completions: 1 << 22,
    is_mute_in_error: false,
    purges_completions: true,
};

const PLAIN: Profile = Profile { has_windows: false, purges_completions: false, ..MLX5 };

const PROFILES: [Profile; 5] = [
    MLX5,
    Profile {
        name: "devices like irdma",
        links: &[Roce, Iwarp],
        has_windows: true,
        max_inline: 48,
        max_send_elements: 3,
        max_read_elements: 1,
        max_receive_elements: 3,
        ..PLAIN
    },
    Profile { name: "devices like bnxt_re", links: &[Roce], max_inline: 96, ..PLAIN },
    Profile {
        name: "devices like cxgb4",
        links: &[Iwarp],
        max_inline: 280,
        max_read_elements: 1,
        max_receive_elements: 4,
        is_mute_in_error: true,
        ..PLAIN
    },
    Profile { name: "devices like hfi1", links: &[InfiniBand], max_inline: 0, ..PLAIN },
];

pub fn choose_link() -> LinkKind {
    chance::pick(&[InfiniBand, Roce, Iwarp])
}

impl Profile {
    /// Often with queues far shorter than any real device's, so that a short run fills them.
    pub fn choose(link: LinkKind) -> Self {
        let suited: Vec<_> = PROFILES.into_iter().filter(|it| it.links.contains(&link)).collect();
        let profile = chance::pick(&suited);
        Self {
            read_depth: chance::pick(&[1, 2, profile.read_depth]),
            max_work_requests: chance::pick(&[8, 16, 32, profile.max_work_requests]),
            max_completions: chance::pick(&[64, 1024, profile.max_completions]),
            ..profile
        }
    }
}
