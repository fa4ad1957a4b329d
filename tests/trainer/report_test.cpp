#include <cmath>

#include "tests/trainer/fixtures.h"
#include "trainer/report/console.h"
#include "trainer/report/json.h"
#include "trainer/report/output_folder.h"
#include "trainer/report/remedies.h"

namespace allstep::trainer {
namespace {

TEST(Table, TextStaysText) {
  EXPECT_EQ(
      csv_line({"007", "a,\"b\"\n", "=1+1", " -x", "-1", "\x1b[0m\xff", std::int64_t{7}, 0.1F, {}}),
      "\"007\",\"a,\"\"b\"\"\n\",\"'=1+1\",\"' -x\",\"-1\",\"\\x1b[0m\\xff\",7,0.1,\n");
  const Json cells{json_of("=\"é\"\xff"), json_of(NAN), json_of({}), json_of(0.1F)};
  EXPECT_EQ(json_text(cells), "[\"=\\\"é\\\"\ufffd\", null, null, 0.1]");
}

TEST(Status, FitsAnyTerminal) {
  const Status status{2, 5, 500, 1000, 0.41234, 51234.5, 187};
  EXPECT_EQ(status.text(std::nullopt),
            "epoch 2/5  step 500/1000  loss 0.4123  51,235 samples/s  3:07 left");
  EXPECT_EQ(status.text(80),
            "epoch 2/5  [####....] 500/1000  loss 0.4123  51,235 samples/s  3:07 left");
  for (int columns = 1; columns < 200; ++columns)
    EXPECT_LT(std::ssize(status.text(columns)), columns);
}

TEST(Waiting, SaysWhoWasWaitedForAndWhatWouldHelp) {
  using detail::Waiting;
  const auto advice = [](const Waiting& waiting) {
    const std::string text = waiting.text(kConfigRemedies);
    return text.substr(std::min(text.find('\n'), text.size() - 1) + 1);
  };
  Waiting waiting{.seconds = 100, .ranks = {{0, 38, 1, 0.6}, {4, 2, 1, 0.4}}, .one_host = true};
  EXPECT_EQ(advice(waiting),
            "Rank 4 kept the others waiting for 36% of the time. Set distributed.balance = true to "
            "give it fewer samples.");
  waiting.balanced = true;
  EXPECT_TRUE(detail::contains(advice(waiting), "gave it 40% of each batch"));
  waiting.ranks[1].loading = 30;
  EXPECT_TRUE(detail::contains(advice(waiting), "30% waiting for its data: raise data.threads"));
  waiting.ranks[1].waited = 37;
  EXPECT_TRUE(advice(waiting).starts_with("All ranks waited at least 37%"));
  waiting.one_host = false;
  EXPECT_TRUE(detail::contains(advice(waiting), "distributed.wire"));
  waiting.more_ranks_than_cores = true;
  EXPECT_TRUE(detail::contains(advice(waiting), "use fewer"));
  waiting.ranks = {{0, 3}, {1, 1}};
  EXPECT_EQ(advice(waiting), "");
  waiting.ranks = {{0, 3, 50}, {1, 1, 52}};
  EXPECT_TRUE(advice(waiting).starts_with("Every rank spent at least 50% waiting for its data"));
  waiting.ranks.pop_back();
  EXPECT_TRUE(advice(waiting).starts_with("Every rank spent at least 50% waiting for its data"));
}

TEST(Signature, QuotesClassNames) {
  const Signature signature{{3, 8, 8}, 2, {"a \"b\"", "é"}};
  EXPECT_EQ(signature.to_json(),
            "{\"input\": [3, 8, 8], \"outputs\": 2, \"classes\": [\"a \\\"b\\\"\", \"é\"]}\n");
}

class Output : public FolderTest {
 protected:
  Config config = config_with({"output.dir=" + folder.string()});
};

TEST_F(Output, ARankThatWasGivenUpNoLongerReachesTheLog) {
  OutputFolder given_up(config, Arguments());
  make_folder(folder / "checkpoints");
  given_up.open_logs(0, 0);
  given_up.log({.event = "before"});
  OutputFolder heir = OutputFolder::take_over(config);
  heir.open_logs(0, given_up.metrics_bytes());
  given_up.log({.event = "too late"});
  heir.log({.event = "after"});
  EXPECT_EQ(read_text(folder / "metrics.jsonl", 1000),
            Record{.event = "before"}.to_json() + "\n" + Record{.event = "after"}.to_json() + "\n");
}

TEST_F(Output, CutsTheLogBackToTheCheckpoint) {
  const std::string line = R"({"event": "eval", "epoch": 1, "step": 2, "samples": 3, "loss": null})"
                           "\n";
  OutputFolder output(config, Arguments());
  make_folder(folder / "checkpoints");
  for (const auto& [saved, kept] :
       {std::pair(4, "one\n"), {6, "one\n"}, {99, "one\ntwo\n"}, {0, ""}}) {
    write("metrics.jsonl", "one\ntwo\ntor");
    output.open_logs(1, saved);
    output.log({"eval", 1, 2, 3, {{"loss", NAN}}});
    EXPECT_EQ(read_text(folder / "metrics.jsonl", 999), kept + line);
  }
}

TEST_F(Output, ClearsOnlyItsOwnFiles) {
  OutputFolder output(config, Arguments());
  output.open_logs(0, 0);
  write("model.safetensors", "ours");
  const std::vector<Path> kept{folder / "job.lock", write("notes.txt", "theirs"),
                               write("tensorboard/events.out.tfevents.1.host", "theirs")};
  output.clear();
  EXPECT_EQ(list_files(folder), kept);
}

TEST_F(Output, LeavesAnotherProgramsResultsAlone) {
  const Path model = write("model.safetensors", "theirs");
  EXPECT_REFUSED(OutputFolder(config, Arguments()), "model.safetensors is not from an allstep job");
  config.model.init = model;
  EXPECT_REFUSED(OutputFolder(config, Arguments()),
                 "model.init is the file that this job would replace");
}

}  // namespace
}  // namespace allstep::trainer
