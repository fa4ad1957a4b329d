#include <allstep/settings.h>

#include <algorithm>
#include <array>
#include "tests/trainer/fixtures.h"
#include "trainer/config/arguments.h"
#include "trainer/config/identity.h"
#include "trainer/config/render.h"
#include "trainer/config/schedule.h"
#include "trainer/config/trained_job.h"

namespace allstep::trainer {
namespace {

using ConfigFile = FolderTest;

const std::string kJob = "[model]\nname = 'mlp'\n[data]\nformat = 'npy'\npath = 'données brutes'\n";

Config parsed(const std::string& text, bool custom = false) {
  return resolve(Document::parse(text, "/jobs/job.toml"), custom);
}

TEST_F(ConfigFile, ReadsTheSameFromAnyEditor) {
  const std::string plain = kJob + "[optimizer]\nlr = 1.0\n[train]\nmax_steps = 1000\n";
  std::string windows = "\xef\xbb\xbf";
  for (const char letter : kJob + "[optimizer]\n\tlr=1 # fast\n[train]\nmax_steps = 1e3") {
    windows += letter == '\n' ? "\r\n" : std::string(1, letter);
  }
  EXPECT_EQ(render_resolved(parsed(windows)), render_resolved(parsed(plain)));
  EXPECT_EQ(resolve(Document::load(write("a.toml", windows)), false).optimizer.lr, 1.0);
}

TEST_F(ConfigFile, NamesTheLineAndTheCause) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"[train]\nepohcs = 3", "job.toml:7: unknown key train.epohcs; the nearest is train.epochs"},
      {"[train]\nlr = 3", "the nearest is optimizer.lr"},
      {"[optimiser]\nname = 'sgd'", "the nearest is optimizer.name"},
      {"[optimizer]\nlearning_rate = 3", "the nearest is optimizer.lr"},
      {"[train]\nepochs = '3'", R"(job.toml:7: train.epochs must be a whole number, not "3")"},
      {"[train]\nepochs = 2.5", "must be a whole number"},
      {"[train]\nbatch_size = 0", "train.batch_size must be at least 1"},
      {"[train]\ndtype = 'half'", R"("float32", "float64" or "bfloat16")"},
      {"[optimizer]\nlr = nan", "optimizer.lr must be a number"},
      {"[optimizer]\nlr = .5", "job.toml:7: Error while parsing"},
      {"[optimizer]\nname = “sgd”", "\n  name = “sgd”\nTOML looks like this"},
      {"[optimizer]\nname é= 'sgd'", "job.toml:7: Error while parsing key-value pair: expected"},
      {"[optimizer]\nlr = 1ж", "job.toml:7: Error while parsing"},
      {"[optimizer]\nbetas = [0.9]", "must be two numbers"},
      {"[eval]\nmetric = ''", "eval.metric must be a name"},
      {"[task]\nprogram = 'mine'", "this job has its own worker"},
      {std::string(5000, 'a') + " = 1", "the line is longer than 4096 bytes"},
  };
  for (const auto& item : cases) EXPECT_REFUSED(parsed(kJob + item.first), item.second);
  EXPECT_REFUSED(parsed(""), "model.name is missing");
  EXPECT_REFUSED(Document::load(write("a.toml", kJob + "[output]\ndir = 'caf\xe9'")),
                 "a.toml:7: the line is not UTF-8");
  EXPECT_REFUSED(Document::load(write("a.toml", std::string("\xff\xfe[\0", 4))),
                 "a.toml:1: the line is not UTF-8");
  EXPECT_REFUSED(Document::load(folder), "is a folder");
  EXPECT_REFUSED(Document::load(write("big.toml", std::string(2 << 20, '\n'))),
                 "the limit is 1048576");
}

TEST_F(ConfigFile, PathsStartAtTheFileOrAtTheWorkingDirectory) {
  EXPECT_EQ(parsed(kJob).data.path, "/jobs/données brutes");
  EXPECT_EQ(parsed(kJob).output.dir, "/jobs/runs/job");
  EXPECT_EQ(config_with({"output.dir=007"}).output.dir, std::filesystem::current_path() / "007");
  EXPECT_EQ(config_with({"output.dir=a,b=c"}).output.dir,
            std::filesystem::current_path() / "a,b=c");
  ::setenv("HOME", "/home/ann", 1);
  EXPECT_EQ(parsed(kJob + "[output]\ndir = '~/out'").output.dir, "/home/ann/out");
}

TEST_F(ConfigFile, SetTakesWhatPeopleType) {
  const Config config = config_with({"model.hidden=4,5", "optimizer.name=sgd", "optimizer.lr=.5",
                                     "train.epochs=9", "train.epochs=", "model.freeze=[layers.0]"});
  EXPECT_EQ(config.model.hidden, (Shape{4, 5}));
  EXPECT_EQ(config.optimizer.lr, 0.5);
  EXPECT_EQ(config.optimizer.weight_decay, 0.0);
  EXPECT_EQ(config.train.epochs, 1);
  EXPECT_EQ(config.model.freeze, std::vector<std::string>{"layers.0"});
  EXPECT_REFUSED(config_with({"train.epochs"}), "--set takes section.key=value");
  EXPECT_REFUSED(config_with({"train.epoch="}), "--set: unknown key train.epoch");
}

TEST_F(ConfigFile, WarnsOfKeysWithoutEffect) {
  const Config config = config_with({"optimizer.momentum=0.9"});
  EXPECT_EQ(config.warnings, std::vector<std::string>{
                                 "--set: optimizer.momentum has no effect here; it is for sgd"});
}

TEST_F(ConfigFile, ATaskReadsItsOwnTable) {
  const Config config =
      parsed("[task]\nprogram = 'mine'\nwidth = 3\nfile = 'a.txt'\ndepht = 2", true);
  Settings settings(config.document);
  EXPECT_EQ(settings.get<double>("width"), 3.0);
  EXPECT_EQ(settings.get<Path>("file"), "/jobs/a.txt");
  EXPECT_EQ(settings.get<std::int64_t>("depth", 7), 7);
  EXPECT_REFUSED(settings.get<bool>("width"), "job.toml:3: task.width must be true or false");
  EXPECT_REFUSED(settings.reject_unread(),
                 "job.toml:5: unknown key task.depht; the nearest is task.depth");
}

TEST_F(ConfigFile, AQuotedKeyIsOneKeyAndAnEmptyTableAValue) {
  const std::string given = R"({list = [{"a.b" = {}}], none = {}, rates = {"" = 2, "x.0" = 1}})";
  Document document = Document::parse(
      "data = {format = 'npy', path = '.'}\n[train]\n[model]\npython = 'a:b'\narguments = " + given,
      "/jobs/job.toml");
  const auto arguments = [](const Config& config) {
    return Literal{config.model.arguments}.to_toml();
  };
  EXPECT_EQ(arguments(parsed(render_resolved(resolve(document, false)))), given);
  for (const char* change : {"model.arguments.list=", "model.arguments.rates.'x.0'=3",
                             R"(model.arguments.none."\"=."={})", "eval={}"}) {
    document.set(change);
  }
  const Config changed = resolve(document, false);
  EXPECT_EQ(arguments(changed), R"({none = {"\"=." = {}}, rates = {"" = 2, "x.0" = 3}})");
  // The record of a job without arguments does not take away those of the config.
  Config bare = changed;
  bare.model.arguments = {};
  EXPECT_REFUSED(resolve_as_trained(document, {render_resolved(bare), "", "model.job.toml"}, false),
                 "trained with {}");

  const Config task = parsed("[task]\nprogram = 'mine'\n'größe' = 1\n'a.b' = 2\na.b = 3", true);
  const Config again = parsed(render_resolved(task), true);
  Settings settings(again.document);
  EXPECT_EQ((Shape{settings.get<std::int64_t>("größe"), settings.get<std::int64_t>("'a.b'"),
                   settings.get<std::int64_t>("a.b")}),
            (Shape{1, 2, 3}));
  EXPECT_NO_THROW(settings.reject_unread());
}

TEST_F(ConfigFile, ResumeRefusesAnotherJobAndNotesOtherChanges) {
  const Identity saved = identify(config_with(), "data", "");
  const auto resume = [&](const std::string& change, const std::string& data = "data") {
    const Config config = config_with({change});
    return check_resumable(config, saved, identify(config, data, "weights"));
  };
  EXPECT_TRUE(resume("data.path=moved").empty());
  EXPECT_EQ(resume("train.epochs=4"), std::vector<std::string>{"train.epochs changed from 1 to 4"});
  EXPECT_REFUSED(resume("train.batch_size=64"), "train.batch_size is 64, but the job");
  EXPECT_REFUSED(resume("model.hidden=[3]"), "model.hidden is [3]");
  EXPECT_REFUSED(resume("model.init=a"), "model.init is");
  EXPECT_REFUSED(resume("train.epochs=1", "other"), "data.path holds other");
}

TEST_F(ConfigFile, ResumeComparesStringsNotTheirEscapes) {
  const Config config = parsed("[task]\nprogram = 'mine'\nprompt = \"é\\n\"", true);
  const Identity now = identify(config, "data", "");
  Identity saved = now;
  saved["task.prompt"] = R"("é\u000a")";
  EXPECT_TRUE(check_resumable(config, saved, now).empty());
  saved["task.prompt"] = R"("é\u0009")";
  EXPECT_REFUSED(check_resumable(config, saved, now), R"(task.prompt is "é\n")");
}

TEST_F(ConfigFile, SchedulesFollowTheirFormulas) {
  const Config cosine =
      config_with({"schedule.name=cosine", "schedule.warmup_steps=4", "schedule.min_lr=0.2",
                   "optimizer.lr=1", "train.epochs=9", "train.max_steps=24"});
  const Schedule schedule(cosine, 10);
  EXPECT_EQ(schedule.steps(), 24);
  EXPECT_EQ(schedule.epochs(), 3);
  EXPECT_DOUBLE_EQ(schedule.learning_rate(0), 0.25);
  EXPECT_DOUBLE_EQ(schedule.learning_rate(4), 1);
  EXPECT_DOUBLE_EQ(schedule.learning_rate(14), 0.6);
  EXPECT_TRUE(schedule.evaluates(20) && schedule.evaluates(24) && !schedule.evaluates(21));
  const Config step =
      config_with({"schedule.name=step", "schedule.every_epochs=2", "optimizer.lr=1"});
  EXPECT_DOUBLE_EQ(Schedule(step, 10).learning_rate(19), 1);
  EXPECT_DOUBLE_EQ(Schedule(step, 10).learning_rate(20), 0.1);
}

constexpr const char* kTableJob = R"(
    model.name = "mlp"
    data = {format = "table", path = "t.csv", label = "y"})";

TEST_F(ConfigFile, ATablesKeysNameOneKindOfJob) {
  const auto with = [](const std::vector<std::string>& assignments) {
    Document document = Document::parse(kTableJob, "job.toml");
    for (const std::string& assignment : assignments) document.set(assignment);
    return resolve(std::move(document), false);
  };
  EXPECT_REFUSED(with({"data.label="}), "data.label is missing");
  EXPECT_REFUSED(with({"data.text=t"}), "data.text needs data.tokenizer");
  EXPECT_REFUSED(with({"data.tokenizer=t"}), "needs the column to read");
  EXPECT_REFUSED(with({"data.text=t", "data.tokenizer=t"}), "set model.python");
  EXPECT_REFUSED(with({"data.prompt=p"}), "needs data.completion");
  EXPECT_REFUSED(with({"data.prompt=p", "data.completion=c"}), "cannot go with data.label");
  EXPECT_REFUSED(with({"model.name=cnn"}), "needs data.image");
  EXPECT_REFUSED(with({"model.name=gpt"}), "text without a label");
  EXPECT_TRUE(with({"model.name=gpt", "data.label=", "data.text=t", "data.tokenizer=t"})
                  .data.predicts_tokens());
}

TEST_F(ConfigFile, EveryLineOfATemplateCanBeSwitchedOn) {
  for (const std::string& kind : template_kinds()) {
    const std::string text =
        render_template(kind, "/jobs/job.toml", {}, kind == "table" ? kTableJob : "");
    EXPECT_TRUE(parsed(text).warnings.empty()) << kind;
    for (auto at = text.find("\n# ", text.find('[')); at != std::string::npos;
         at = text.find("\n# ", at + 1)) {
      const bool needs_another = std::ranges::any_of(
          std::array{"replace_head", "python", "text", "prompt", "completion"},
          [&](const char* key) { return text.substr(at).starts_with(concat("\n# ", key, " ")); });
      EXPECT_TRUE(needs_another || parsed(std::string(text).erase(at + 1, 2)).warnings.empty())
          << text.substr(at, 40);
    }
  }
}

TEST_F(ConfigFile, ShippedConfigsAreSound) {
  int count = 0;
  for (const Path& file : list_files(SOURCE_DIR "/configs")) {
    if (file.extension() != ".toml") continue;
    EXPECT_TRUE(resolve(Document::load(file), false).warnings.empty()) << file;
    ++count;
  }
  EXPECT_GE(count, 6);
}

TEST_F(ConfigFile, TheReferenceListsExactlyTheParsersKeys) {
  const Path file = SOURCE_DIR "/docs/config.md";
  const std::string page = read_text(file, 1 << 20);
  const std::size_t start = page.find("\n### [");
  ASSERT_NE(start, std::string::npos);
  if (std::getenv("ALLSTEP_UPDATE_DOCS"))
    return write_file(file, page.substr(0, start) + render_reference());
  EXPECT_EQ(page.substr(start), render_reference()) << "run this test with ALLSTEP_UPDATE_DOCS=1";
}

TEST(CommandLine, TakesOnlyTheCommandsFlags) {
  const auto parse = [](std::vector<const char*> words) {
    words.insert(words.begin(), "allstep-train");
    return parse_arguments(static_cast<int>(words.size()), words.data());
  };
  const Arguments arguments = parse({"--set", "a=1,2", "my job.toml", "--set=b=2", "--trace"});
  EXPECT_EQ(arguments.assignments, (std::vector<std::string>{"a=1,2", "b=2"}));
  EXPECT_EQ(arguments.config, "my job.toml");
  EXPECT_TRUE(arguments.trace && !arguments.restart);
  EXPECT_REFUSED(parse({}), "name a config file");
  EXPECT_REFUSED(parse({"job.toml", "--set", "a=1", "b=2"}), "needs its own --set");
  EXPECT_REFUSED(parse({"--command", "eval", "job.toml", "--restart"}),
                 "--restart does not apply to eval");
  EXPECT_REFUSED(parse({"job.toml", "--epochs"}), "see --help");
}

}  // namespace
}  // namespace allstep::trainer
