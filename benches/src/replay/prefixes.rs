//! Prefix caching: the blocks that prompts share, and which of them a cache holds at any time.

use std::{
    collections::{BTreeMap, HashMap},
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
};

use heedful::Result;

use super::Options;
use crate::trace::{Request, check_block_ids};

/// The blocks of every prompt. Two prompts have the same block only if they agree up to its end.
pub struct Prefixes {
    /// Each request's blocks. Its last token is in none, since that is always computed.
    chains: Vec<Vec<usize>>,
    blocks: usize,
    block_tokens: usize,
    page_size: usize,
}

/// What decides a token's values: the block that it is in, or else its request.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Origin {
    Block(usize),
    Request(usize),
}

impl Prefixes {
    pub fn new(requests: &[Request], options: &Options) -> Result<Self> {
        let Options { block_tokens, page_size, .. } = *options;
        check_block_ids(requests, block_tokens)?;
        let mut known = HashMap::new();
        let chain = |request: &Request| {
            let (whole, mut parent) =
                (request.prompt_tokens.saturating_sub(1) / block_tokens, None);
            let block = |&id| {
                let next = known.len();
                *parent.insert(*known.entry((parent, id)).or_insert(next))
            };
            request.block_ids.iter().take(whole).map(block).collect()
        };
        let chains = requests.iter().map(chain).collect();
        Ok(Self { chains, blocks: known.len(), block_tokens, page_size })
    }

    pub fn origin(&self, request: usize, position: usize) -> Origin {
        let block = self.chain(request).get(position / self.block_tokens);
        block.map_or(Origin::Request(request), |&block| Origin::Block(block))
    }

    /// The seed of a token's values.
    pub fn seed(&self, layer: usize, request: usize, position: usize) -> usize {
        let token = (layer, self.origin(request, position), position);
        BuildHasherDefault::<DefaultHasher>::new().hash_one(token) as usize
    }

    /// The pages of a request that belong to its blocks.
    pub fn pages_of(&self, request: usize) -> usize {
        self.pages(self.chain(request).len())
    }

    /// The keys of `requests` that are on a page which another of them has too.
    pub fn shared_keys(&self, requests: impl Iterator<Item = usize>) -> u64 {
        let chains = requests.map(|request| self.chain(request));
        let mut chains = Vec::from_iter(chains.filter(|chain| !chain.is_empty()));
        // In this order, what a chain shares with any other it shares with a neighbour.
        chains.sort_unstable();
        let common = |index: usize| match (index.checked_sub(1), chains.get(index)) {
            (Some(before), Some(own)) => {
                own.iter().zip(chains[before]).take_while(|(a, b)| a == b).count()
            }
            _ => 0,
        };
        (0..chains.len()).map(|index| self.keys(common(index).max(common(index + 1))) as u64).sum()
    }

    fn chain(&self, request: usize) -> &[usize] {
        self.chains.get(request).map_or(&[], Vec::as_slice)
    }

    /// The whole pages in the first `blocks` of a prompt. Only those can be shared.
    fn pages(&self, blocks: usize) -> usize {
        blocks * self.block_tokens / self.page_size
    }

    fn keys(&self, blocks: usize) -> usize {
        self.pages(blocks) * self.page_size
    }
}

/// What a step does to the cache of prefixes, in this order.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Changes {
    /// Blocks that make room, before the step runs.
    pub evicted: Vec<usize>,
    /// Requests that start from a cached block, before the step runs.
    pub resumed: Vec<Link>,
    /// Blocks that the step completes.
    pub stored: Vec<Link>,
}

/// A block that ends after the first `keys` of a request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Link {
    pub block: usize,
    pub request: usize,
    pub keys: usize,
}

/// The blocks that are held. One that no request uses stays until its pages are needed, and the
/// least recently used goes first.
pub struct PrefixCache<'a> {
    prefixes: &'a Prefixes,
    states: Vec<State>,
    /// The idle blocks and their pages, by the time at which they fell idle.
    idle: BTreeMap<u64, (usize, usize)>,
    clock: u64,
    idle_pages: usize,
    busy_pages: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum State {
    Absent,
    /// One request is on its way to computing it.
    Pending,
    Busy {
        users: usize,
    },
    Idle {
        since: u64,
    },
}

impl<'a> PrefixCache<'a> {
    pub fn new(prefixes: &'a Prefixes) -> Self {
        let states = vec![State::Absent; prefixes.blocks];
        Self { prefixes, states, idle: BTreeMap::new(), clock: 0, idle_pages: 0, busy_pages: 0 }
    }

    pub fn pages(&self) -> usize {
        self.idle_pages + self.busy_pages
    }

    /// Takes a request's blocks if the cache can then keep to `room` pages, and gives the keys that
    /// it already has. It must wait for a block that another request is computing.
    pub fn acquire(&mut self, request: usize, room: usize, changes: &mut Changes) -> Option<usize> {
        let mut busy_pages = self.busy_pages;
        for (block, pages) in self.blocks_of(request) {
            match self.states[block] {
                State::Pending => return None,
                State::Busy { .. } => {}
                State::Absent | State::Idle { .. } => busy_pages += pages,
            }
        }
        self.busy_pages = Some(busy_pages).filter(|&pages| pages <= room)?;

        let mut last_held = None;
        for (index, (block, pages)) in self.blocks_of(request).enumerate() {
            self.states[block] = match self.states[block] {
                State::Absent | State::Pending => State::Pending,
                State::Busy { users } => State::Busy { users: users + 1 },
                State::Idle { since } => {
                    self.idle.remove(&since);
                    self.idle_pages -= pages;
                    State::Busy { users: 1 }
                }
            };
            if self.states[block] != State::Pending {
                last_held = Some(Link { block, request, keys: self.prefixes.keys(index + 1) });
            }
        }
        while self.pages() > room
            && let Some((_, (block, pages))) = self.idle.pop_first()
        {
            self.states[block] = State::Absent;
            self.idle_pages -= pages;
            changes.evicted.push(block);
        }
        changes.resumed.extend(last_held);
        Some(last_held.map_or(0, |link| link.keys))
    }

    /// Keeps the blocks that a request has completed with its first `done` keys.
    pub fn store(&mut self, request: usize, done: usize, changes: &mut Changes) {
        for (index, (block, _)) in self.blocks_of(request).enumerate() {
            let keys = self.prefixes.keys(index + 1);
            if self.states[block] == State::Pending && keys <= done {
                self.states[block] = State::Busy { users: 1 };
                changes.stored.push(Link { block, request, keys });
            }
        }
    }

    /// Lets go of a finished request's blocks: the last first, so that none outlives one before it.
    pub fn release(&mut self, request: usize) {
        for (block, pages) in self.blocks_of(request).rev() {
            self.states[block] = match self.states[block] {
                State::Busy { users: users @ 2.. } => State::Busy { users: users - 1 },
                _ => {
                    self.clock += 1;
                    self.idle.insert(self.clock, (block, pages));
                    (self.busy_pages, self.idle_pages) =
                        (self.busy_pages - pages, self.idle_pages + pages);
                    State::Idle { since: self.clock }
                }
            };
        }
    }

    /// A request's blocks, each with the number of pages that end in it.
    fn blocks_of(
        &self,
        request: usize,
    ) -> impl DoubleEndedIterator<Item = (usize, usize)> + use<'a> {
        let prefixes = self.prefixes;
        let pages = |index: usize| prefixes.pages(index + 1) - prefixes.pages(index);
        prefixes.chain(request).iter().enumerate().map(move |(index, &block)| (block, pages(index)))
    }
}
