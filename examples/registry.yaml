# Kim et al.'s preparation of a colorectal cancer registry, for the tables of `ehrsatz demo`.
include:
  first treated here: first(surgery, chemotherapy, radiotherapy) - diagnosis_date between 0 and 90 days

rules:
  diagnosis before birth: birth_date <= diagnosis_date
  treatment before diagnosis: first(surgery, chemotherapy, radiotherapy) >= diagnosis_date
  event after death: nothing after death_date
  end before start: surgery.surgery_date <= surgery.discharge_date
  chemotherapy ends before it starts: chemotherapy.start_date <= chemotherapy.end_date
  radiotherapy ends before it starts: radiotherapy.start_date <= radiotherapy.end_date
  pathology before surgery: pathology.pathology_date >= first(surgery)
  death undated: if died = 1 then death_date is present
  more positive nodes than examined: pathology.nodes_positive <= pathology.nodes_examined
