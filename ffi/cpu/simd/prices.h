// What the planners take work to cost, in cycles.
//
// They do not ask the CPU, since one with two kinds of core could then give different plans, and so
// different bits, from run to run.
#pragma once

namespace jaxlstm::simd::prices {

constexpr double kLineBytes = 64, kCacheBytes = 1 << 20;  // the cache that a core has to itself
constexpr double kLastCacheBytes = 8 << 20;               // what it can count on in the shared one

constexpr double kMultiplyAdd = 0.5;              // of one vector
constexpr double kCachedLine = 2, kFarLine = 7;   // to stream one from that cache, or from beyond
constexpr double kUncachedLine = 1;               // on top of any arithmetic, if no cache holds it
constexpr double kPackedLine = 14;                // to pack one, or to add one to another
constexpr double kSharedLine = 8;                 // to fetch one that another core has just written
constexpr double kMeeting = 900;                  // for each doubling of the threads that meet
constexpr double kWaking = 50e3, kHelper = 10e3;  // for any helpers to start, and to call each

}  // namespace jaxlstm::simd::prices
